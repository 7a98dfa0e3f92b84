import re
import unicodedata
from decimal import Decimal
from typing import Any
from uuid import uuid4

from django import forms
from django.contrib.auth.models import User
from django.http import QueryDict

from shop.carts import MAX_QUANTITY, Row
from shop.errors import RequestRejectedError
from shop.models import CartLine, Product

STALE_FORM_MESSAGE = "This form was out of date, so nothing was done. Check it and send it again."
# A customer cannot correct a hidden field, so every error uses `STALE_FORM_MESSAGE`.
HIDDEN_FIELD_ERRORS: dict[str, Any] = dict.fromkeys(
    ["required", "invalid", "invalid_choice"], STALE_FORM_MESSAGE
)


class KeyField(forms.UUIDField):
    def __init__(self) -> None:
        super().__init__(initial=uuid4, widget=forms.HiddenInput({"data-form-key": True}))

    def has_changed(self, initial: Any, data: Any) -> bool:
        return False  # excludes `key` from the admin's change history


class DisplayedPriceField(forms.DecimalField):
    """A hidden field for the rendered price, used only to detect a change of `Product.price`."""

    def __init__(self) -> None:
        super().__init__(
            max_digits=12, widget=forms.HiddenInput, error_messages=HIDDEN_FIELD_ERRORS
        )


class PlainNumberMixin(forms.Field):
    """Rejects the Python literals that `int()` and `Decimal()` accept, such as 1_0 and 1e3."""

    def to_python(self, value: Any) -> Any:
        if not re.fullmatch(r"[+-]?[\d.]*", str(value or "").strip()):
            raise forms.ValidationError(self.error_messages["invalid"], code="invalid")
        return super().to_python(value)


class PlainIntegerField(PlainNumberMixin, forms.IntegerField):
    pass


class PlainDecimalField(PlainNumberMixin, forms.DecimalField):
    pass


class QuantityField(PlainIntegerField):
    def __init__(self, *, min_value: int) -> None:
        message = f"Enter a quantity from {min_value} to {MAX_QUANTITY}."
        super().__init__(
            min_value=min_value,
            max_value=MAX_QUANTITY,
            initial=1,
            error_messages=dict.fromkeys(
                ["required", "invalid", "min_value", "max_value"], message
            ),
        )


class AmountField(PlainDecimalField):
    # Accept a comma only as a thousands separator: "12,50" must not be parsed as 1250.
    GROUPED_NUMBER_PATTERN = re.compile(r"\+?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")

    def __init__(self) -> None:
        super().__init__(
            min_value=Decimal("0.01"),
            max_value=Decimal(10_000),
            decimal_places=2,
            # Use a text input: with type="number", a browser may submit "12,50" as 1250.
            widget=forms.TextInput({"inputmode": "decimal", "placeholder": "0.00"}),
            error_messages={"invalid": "Enter an amount like 1,250.50, with a point for cents."},
        )

    def to_python(self, value: Any) -> Any:
        text = unicodedata.normalize("NFKC", value or "").strip()
        number = text.removeprefix("$").removesuffix("$").strip()
        if self.GROUPED_NUMBER_PATTERN.fullmatch(number):
            number = number.replace(",", "")
        return super().to_python(number)


class ShopForm(forms.Form):
    def get_validated_data(self) -> dict[str, Any]:
        """Return `cleaned_data`, or raise `RequestRejectedError` with the validation errors."""
        if not self.is_valid():
            error_messages = dict.fromkeys(
                str(e) for errors in self.errors.values() for e in errors
            )
            raise RequestRejectedError(" ".join(error_messages))
        return self.cleaned_data


class IdempotentForm(ShopForm):
    """A form with an idempotency key, new on each render, that identifies duplicate submissions."""

    key = KeyField()

    class Media:
        js = ["shop/keys.js"]

    def clean(self) -> dict[str, Any] | None:
        if self.errors.pop("key", None):
            # Replace `key`, and keep the other submitted values.
            self.data = {**dict(self.data.items()), "key": uuid4()}
            self.add_error(None, STALE_FORM_MESSAGE)
        return super().clean()


class AddToCartForm(IdempotentForm):
    quantity = QuantityField(min_value=1)


class BuyForm(AddToCartForm):
    price = DisplayedPriceField()


class CartRowForm(ShopForm):
    """One row of the cart form. `prefix` is the product's primary key."""

    product = forms.ModelChoiceField(
        Product.objects.all(), widget=forms.HiddenInput, error_messages=HIDDEN_FIELD_ERRORS
    )
    price = DisplayedPriceField()
    shown = forms.IntegerField(widget=forms.HiddenInput, error_messages=HIDDEN_FIELD_ERRORS)
    quantity = QuantityField(min_value=0)

    @classmethod
    def from_line(cls, line: CartLine) -> CartRowForm:
        product, quantity = line.product, line.quantity
        row = Row(product, product.price, shown=quantity, quantity=quantity)
        form = cls(initial=row._asdict(), prefix=str(product.pk))
        form.fields["quantity"].widget.attrs["aria-label"] = f"Quantity of {product}"
        return form

    @classmethod
    def parse_rows(cls, data: QueryDict, *, skip_invalid: bool = False) -> list[Row]:
        prefixes = [name.removesuffix("-product") for name in data if name.endswith("-product")]
        row_forms = [cls(data, prefix=prefix) for prefix in prefixes]
        return [
            Row(**form.get_validated_data())
            for form in row_forms
            if form.is_valid() or not skip_invalid
        ]


class RemovalForm(ShopForm):
    product = forms.ModelChoiceField(Product.objects.all(), error_messages=HIDDEN_FIELD_ERRORS)


class RemovedProductsForm(ShopForm):
    removed = forms.ModelMultipleChoiceField(Product.objects.all())


class TopUpForm(IdempotentForm):
    amount = AmountField()


class TransferForm(IdempotentForm):
    recipient = forms.CharField(max_length=150, widget=forms.TextInput({"placeholder": "Username"}))
    amount = AmountField()

    def clean_recipient(self) -> User:
        name = User.normalize_username(self.cleaned_data["recipient"])
        active_users = User.objects.filter(is_active=True)
        matches = active_users.filter(username=name) or active_users.filter(username__iexact=name)
        # Reject an ambiguous match, such as "sam" when both "Sam" and "SAM" exist.
        if len(matches) != 1:
            raise forms.ValidationError(f"No customer is called exactly “{name}”.")
        return matches[0]

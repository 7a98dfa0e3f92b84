"""Makes a `ModelForm` detect edits against the rendered values, not the current row.

Each field is rendered with a hidden token: a digest of the shown value, and the time. Django's own
`show_hidden_initial` would put the value in the page, even for a password.
"""

import dataclasses
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from django import forms
from django.core.exceptions import ValidationError
from django.db.models import Model
from django.utils import formats, timezone
from django.utils.crypto import salted_hmac
from django.utils.safestring import SafeString
from django.utils.text import Truncator, normalize_newlines
from django.utils.translation import gettext as _

if TYPE_CHECKING:
    _Base = forms.ModelForm[Any]
else:
    _Base = object


@dataclasses.dataclass
class StaleState:
    """The conflict detection state that all forms of one request share."""

    #: Maps a field's token to the digest of the value that an earlier request saved.
    saved_digests: Mapping[str, str]
    #: Maps a field's token to the digest of the value that the current request posted.
    posted_digests: dict[str, str] = dataclasses.field(default_factory=dict)
    has_conflict: bool = False


#: Returns whether the current user has saved the instance since the given time.
type HasSavedSince = Callable[[Model, datetime], bool]


def add_stale_check[F](
    form_class: type[F], has_saved_since: HasSavedSince, state: StaleState
) -> type[F]:
    """Return a subclass of `form_class` whose validation reports conflicts and updates `state`."""
    attributes = {"_has_saved_since": staticmethod(has_saved_since), "_stale_state": state}
    # Bypass the metaclass, which would recreate `base_fields` and discard changes to them.
    bases = _StaleCheck, form_class
    return type.__new__(type(form_class), form_class.__name__, bases, attributes)


class _StaleCheck(_Base):
    _has_saved_since: HasSavedSince
    _stale_state: StaleState

    def __getitem__(self, name: str) -> forms.BoundField:
        bound = super().__getitem__(name)
        if name in self._model_fields and "as_widget" not in vars(bound):
            vars(bound)["as_widget"] = partial(self._render_with_token, bound)
        return bound

    @cached_property
    def changed_data(self) -> list[str]:
        return [name for name in super().changed_data if self._stale_fields.get(name, True)]

    def full_clean(self) -> None:
        # Disable unedited fields, so that Django ignores their posted values. File fields are
        # exempt, because an empty upload already keeps the current file.
        names = [name for name, is_edited in self._stale_fields.items() if not is_edited]
        unedited = [self.fields[name] for name in names if not _is_file_field(self.fields[name])]
        for field in unedited:
            field.disabled = True
        try:
            super().full_clean()
        finally:
            for field in unedited:
                field.disabled = False

    def clean(self) -> dict[str, Any] | None:
        for name, model_field in self._model_fields.items():
            if self._stale_fields.get(name):
                self._stale_state.has_conflict = True
                self.add_error(name, ValidationError(self._describe_conflict(name), code="stale"))
            elif name in self.cleaned_data and not model_field.is_relation:
                # A form drops microseconds and normalizes newlines, so keep the stored value.
                field, stored = self.fields[name], getattr(self.instance, name)
                cleaned_digest = _digest_value(field, self.cleaned_data[name])
                is_same = cleaned_digest == _digest_value(field, self[name].initial)
                if is_same and self.initial.get(name) is stored and not _is_file_field(field):
                    self.cleaned_data[name] = stored
        for name in self._model_fields.keys() & self.changed_data:
            bound = self[name]
            if (token := self.data.get(_get_token_name(bound))) and not _is_file_field(bound.field):
                self._stale_state.posted_digests[token] = _digest_posted_value(bound, "")
        return super().clean()

    @cached_property
    def _model_fields(self) -> dict[str, Any]:
        meta = self.instance._meta
        fields = [] if self.instance._state.adding else [*meta.concrete_fields, *meta.many_to_many]
        return {
            field.name: field
            for field in fields
            if not field.primary_key and field.name in self.initial and field.name in self.fields
        }

    @cached_property
    def _stale_fields(self) -> dict[str, bool]:
        """Map each field that changed since rendering to whether the user also edited the field."""
        stale_fields = {}
        for name in self._model_fields:
            bound = self[name]
            token = self.data.get(_get_token_name(bound), "")
            rendered_digest, _, timestamp = token.partition(":")
            # A page restored from browser history posts its old token with the saved value.
            rendered_digest = self._stale_state.saved_digests.get(token, rendered_digest)
            current_digest = _digest_value(bound.field, bound.initial)
            if rendered_digest in ("", current_digest) or bound.field.disabled:
                continue
            posted_digest = _digest_posted_value(bound, rendered_digest)
            # In a double submission, the first request has already saved the posted value.
            is_resubmission = posted_digest == current_digest and self._has_saved_since(
                self.instance, _parse_time(timestamp)
            )
            stale_fields[name] = posted_digest != rendered_digest and not is_resubmission
        return stale_fields

    def _describe_conflict(self, name: str) -> str:
        if isinstance(self.fields[name].widget, forms.PasswordInput):
            return _("This has changed since you opened the page. Save again to replace it.")
        value = getattr(self.instance, name)
        if self._model_fields[name].many_to_many:
            value = ", ".join(map(str, value.all()))
        elif self._model_fields[name].choices:
            value = getattr(self.instance, f"get_{name}_display")()
        elif isinstance(value, datetime) and timezone.is_aware(value):
            value = timezone.localtime(value)
        text = "" if value is None else str(formats.localize(value))
        message = _("This has changed to “%s” since you opened the page. Save again to replace it.")
        return message % Truncator(text).chars(500)

    def _render_with_token(
        self,
        bound: forms.BoundField,
        widget: forms.Widget | None = None,
        attrs: dict[str, Any] | None = None,
        only_initial: bool = False,
    ) -> SafeString:
        html = type(bound).as_widget(bound, widget, attrs, only_initial)
        if only_initial:
            return html
        name = _get_token_name(bound)
        token = self.data.get(name)
        # Renew the token after a conflict, because the error message shows the current value.
        if not token or self.has_error(bound.name, "stale"):
            token = f"{_digest_value(bound.field, bound.initial)}:{timezone.now().timestamp()}"
        return html + forms.HiddenInput().render(name, token, renderer=self.renderer)


def _get_token_name(bound: forms.BoundField) -> str:
    return f"shown-{bound.html_name}"


def _is_file_field(field: forms.Field) -> bool:
    return isinstance(field, forms.FileField)


def _parse_time(timestamp: str) -> datetime:
    try:
        return datetime.fromtimestamp(float(timestamp), timezone.now().tzinfo)
    except ValueError, OverflowError, OSError:
        return timezone.now()


def _digest_posted_value(bound: forms.BoundField, rendered_digest: str) -> str:
    field = bound.field
    if _is_file_field(field):
        return rendered_digest if bound.data is None else ""
    try:
        # Compare foreign keys uncleaned, because the referenced row may have been deleted.
        is_key = isinstance(field, forms.ModelChoiceField)
        return _digest_value(field, bound.data if is_key else field.clean(bound.data))
    except ValidationError:
        return _digest_value(field, bound.data)


def _digest_value(field: forms.Field, value: object) -> str:
    """Return a digest of `value` that is unchanged by rendering and resubmitting `field`."""
    value = field.prepare_value(value)
    if isinstance(value, list | tuple):
        value = sorted(map(str, value)) or None
    elif isinstance(value, Decimal):
        value = value.normalize()
    elif isinstance(value, datetime) and timezone.is_aware(value):
        value = value.astimezone(UTC)
    text = normalize_newlines("" if value is None else str(value))
    text = text.strip() if getattr(field, "strip", False) else text
    return salted_hmac(__name__, text, algorithm="sha256").hexdigest()[:32]

"""The JSON API for products, purchases and payments. Swagger UI is served at /api/."""

from typing import Any
from uuid import UUID

from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.urls import path
from drf_spectacular.utils import extend_schema
from drf_spectacular.views import SpectacularAPIView, SpectacularSwaggerView
from rest_framework import mixins, serializers, status
from rest_framework.decorators import action
from rest_framework.exceptions import APIException
from rest_framework.permissions import DjangoModelPermissionsOrAnonReadOnly, IsAuthenticated
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.routers import SimpleRouter
from rest_framework.viewsets import GenericViewSet, ReadOnlyModelViewSet

from distlock import idempotent
from distlock.rest_framework import IdempotentCreateMixin, LockedObjectMixin
from shop import orders, purchases, stock
from shop.carts import MAX_QUANTITY
from shop.errors import RequestRejectedError
from shop.models import Order, OrderLine, Product


class ProductSerializer(serializers.ModelSerializer[Product]):
    class Meta:
        model = Product
        fields = ["id", "name", "description", "price", "stock"]


class PurchaseSerializer(serializers.Serializer[None]):
    quantity = serializers.IntegerField(min_value=1, max_value=MAX_QUANTITY)
    price = serializers.DecimalField(
        max_digits=8, decimal_places=2, help_text="The unit price that the customer has seen."
    )


class OrderLineSerializer(serializers.ModelSerializer[OrderLine]):
    class Meta:
        model = OrderLine
        fields = ["product", "quantity", "total"]


class OrderSerializer(serializers.ModelSerializer[Order]):
    lines = OrderLineSerializer(many=True)

    class Meta:
        model = Order
        fields = ["id", "status", "lines", "total", "expires_at", "tracking_number"]


class IdempotentRequest(Request):
    """The type annotation for a request that has passed `IsAuthenticated` and `@idempotent`."""

    user: User
    idempotency_key: str


class RejectedError(APIException):
    status_code = status.HTTP_400_BAD_REQUEST

    def __init__(self, error: RequestRejectedError) -> None:
        super().__init__({"detail": str(error), "code": "rejected"})


class ProductViewSet(
    LockedObjectMixin,
    IdempotentCreateMixin,
    mixins.CreateModelMixin,
    mixins.ListModelMixin,
    mixins.RetrieveModelMixin,
    mixins.UpdateModelMixin,
    GenericViewSet[Product],
):
    """The product catalogue. Reads are public, and writes require the model's permissions."""

    queryset = Product.objects.order_by("pk")
    serializer_class = ProductSerializer
    permission_classes = [DjangoModelPermissionsOrAnonReadOnly]

    def perform_update(self, serializer: serializers.BaseSerializer[Product]) -> None:
        stock.save_stock([serializer.save()])  # also updates the cached sold-out flag

    @extend_schema(request=PurchaseSerializer, responses={201: OrderSerializer})
    @action(detail=True, methods=["post"], permission_classes=[IsAuthenticated])
    @idempotent()
    def buy(self, request: IdempotentRequest, pk: str) -> Response:
        """Create an order that reserves product `pk`. Idempotent for each `Idempotency-Key`."""
        product = self.get_object()
        serializer = PurchaseSerializer(data=request.data)
        serializer.is_valid(raise_exception=True)
        items = {product.pk: purchases.Item(**serializer.validated_data)}
        key = UUID(request.idempotency_key)
        try:
            order = purchases.place_order(purchases.Purchase(request.user, key, items))
        except RequestRejectedError as error:
            raise RejectedError(error) from error
        return Response(OrderSerializer(order).data, status.HTTP_201_CREATED)


class OrderViewSet(ReadOnlyModelViewSet[Order]):
    """The read-only list and details of the authenticated user's orders, and their payment."""

    queryset = Order.objects.prefetch_related("lines").order_by("-pk")
    serializer_class = OrderSerializer
    permission_classes = [IsAuthenticated]

    def get_queryset(self) -> QuerySet[Order]:
        return super().get_queryset().filter(customer=self.request.user.pk)

    # `LockedObjectMixin` is unnecessary: `pay_order()` locks the order and wallet together.
    @extend_schema(request=None)
    @action(detail=True, methods=["post"])
    def pay(self, request: Request, pk: str) -> Response:
        """Charge the customer's wallet for order `pk`. The request is idempotent."""
        order = self.get_object()
        try:
            orders.pay_order(order)
        except RequestRejectedError as error:
            raise RejectedError(error) from error
        return Response(self.get_serializer(order).data)


router = SimpleRouter()
router.register("products", ProductViewSet)
router.register("orders", OrderViewSet)

app_name = "api"
urlpatterns: list[Any] = [
    path("", SpectacularSwaggerView.as_view(url_name="api:schema"), name="docs"),
    path("schema/", SpectacularAPIView.as_view(), name="schema"),
    *router.urls,
]

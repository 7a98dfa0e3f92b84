"""A URLconf with a viewset for each kind of lookup."""

import time

from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.permissions import SAFE_METHODS, BasePermission
from rest_framework.response import Response
from rest_framework.routers import SimpleRouter
from rest_framework.viewsets import ModelViewSet

from distlock import idempotent
from distlock.rest_framework import IdempotentCreateMixin, LockedObjectMixin
from tests.testapp.models import Item, Sale, Specimen


class SpecimenSerializer(serializers.ModelSerializer):
    class Meta:
        model = Specimen
        fields = ["id", "integer", "decimal", "slug", "coupons"]


class IsOwner(BasePermission):
    def has_permission(self, request, view):
        return request.headers.get("X-User") != "banned"

    def has_object_permission(self, request, view, obj):
        return request.method in SAFE_METHODS or obj.char == request.headers.get("X-User", "")


def add_unchecked(specimen, amount):
    """Read, pause and write without the staleness check, so that only the lock prevents a loss."""
    time.sleep(0.002)
    specimen.integer += amount
    Specimen.objects.filter(pk=specimen.pk).update(integer=specimen.integer)


class SpecimenViewSet(LockedObjectMixin, IdempotentCreateMixin, ModelViewSet):
    queryset = Specimen.objects.filter(boolean=False)
    serializer_class = SpecimenSerializer
    permission_classes = [IsOwner]
    lock_options = {"wait": 60}

    def perform_update(self, serializer):
        if amount := self.request.data.get("add"):
            add_unchecked(serializer.instance, amount)
        else:
            serializer.save()

    def perform_destroy(self, instance):
        time.sleep(0.002)
        Item.objects.create(stock=instance.integer)  # records the final value
        instance.delete()

    @action(detail=True, methods=["post"])
    def increment(self, request, **kwargs):
        add_unchecked(specimen := self.get_object(), 1)
        if "fail" in request.data:
            raise serializers.ValidationError("No.")
        return Response(specimen.integer)

    @action(detail=True, methods=["post"])
    @idempotent()
    def sell(self, request, **kwargs):
        add_unchecked(self.get_object(), -1)
        return Response(Sale.objects.create(item_id=1).pk, 201)


router = SimpleRouter()
for field in ("pk", "uuid", "slug"):
    router.register(field, type("ViewSet", (SpecimenViewSet,), {"lookup_field": field}), field)
urlpatterns = router.urls

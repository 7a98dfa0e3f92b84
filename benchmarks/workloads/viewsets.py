"""Compares a PATCH through `LockedObjectMixin` with a PATCH through a handwritten lock."""

from collections.abc import Callable
from io import BytesIO
from itertools import count
from time import perf_counter
from typing import Any

from django.core.handlers.wsgi import WSGIHandler
from django.db import connection
from django.test import RequestFactory, override_settings
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.routers import SimpleRouter
from rest_framework.serializers import ModelSerializer
from rest_framework.viewsets import ModelViewSet

from distlock.rest_framework import LockedObjectMixin

from ..definitions import RedisEndpoint, Sample
from ..meters import measure_medians
from ..store.models import LockableArticle

# The benchmarks do not install django.contrib.auth.
_DRF_SETTINGS = {"UNAUTHENTICATED_USER": None}


class ArticleSerializer(ModelSerializer[LockableArticle]):
    class Meta:
        model = LockableArticle
        fields = "__all__"


class UnlockedViewSet(ModelViewSet[LockableArticle]):
    authentication_classes = []
    queryset = LockableArticle.objects.all()
    serializer_class = ArticleSerializer


class MixinViewSet(LockedObjectMixin, UnlockedViewSet):
    pass


class HandwrittenViewSet(UnlockedViewSet):
    """A viewset that checks permissions before locking, like the mixin, but sends no ETag."""

    def partial_update(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        with self.get_object().locked() as article:
            serializer = self.get_serializer(article, data=request.data, partial=True)
            serializer.is_valid(raise_exception=True)
            serializer.save()
            return Response(serializer.data)


router = SimpleRouter()
router.register("mixin", MixinViewSet, "mixin")
router.register("handwritten", HandwrittenViewSet, "handwritten")
urlpatterns = router.urls


def measure_viewsets(endpoint: RedisEndpoint, seconds: float) -> Sample:
    article = LockableArticle.objects.create(stock=0)
    # Persist the connection: the time to reconnect would mask the mixin's overhead.
    connection.settings_dict["CONN_MAX_AGE"] = None
    connection.close()
    with override_settings(ROOT_URLCONF=__name__, REST_FRAMEWORK=_DRF_SETTINGS):
        paths = [f"/{prefix}/{article.pk}/" for prefix in ("mixin", "handwritten")]
        stocks = count(1_000_000)
        operations = [_prepare_request(path, stocks.__next__) for path in paths]
        mixin, handwritten = measure_medians(operations, seconds, perf_counter)
    article.delete()
    return Sample(
        {"mixin": mixin * 1e6, "handwritten": handwritten * 1e6, "ratio": mixin / handwritten}
    )


def _prepare_request(path: str, get_stock: Callable[[], int]) -> Callable[[], None]:
    application = WSGIHandler()
    environ = RequestFactory().patch(path, {"stock": get_stock()}, "application/json").environ

    def send_request() -> None:
        body = BytesIO(b'{"stock": %d}' % get_stock())
        response = application(environ | {"wsgi.input": body}, lambda *args: lambda data: None)
        response.close()
        if response.status_code != 200:
            raise RuntimeError(f"PATCH {path} returned {response.status_code}.")

    return send_request

"""View factories: each wraps `handler` in one kind of view and applies the `lock` decorator."""

from asgiref.sync import sync_to_async
from django.utils.decorators import method_decorator
from django.views import View
from rest_framework.decorators import api_view
from rest_framework.views import APIView
from rest_framework.viewsets import ViewSet


def create_function_view(lock, handler):
    return lock(lambda request, **kwargs: handler(request))


def create_method_view(lock, handler, base=View):
    class LockedView(base):
        @lock
        def post(self, request, **kwargs):
            return handler(request)

    return LockedView.as_view()


def create_dispatch_view(lock, handler, base=View):
    @method_decorator(lock, name="dispatch")
    class LockedView(base):
        def post(self, request, **kwargs):
            return handler(request)

    return LockedView.as_view()


def create_wrapped_class_view(lock, handler):
    return lock(create_method_view(lambda post: post, handler))


def create_drf_function_view(lock, handler):
    return api_view(["POST"])(create_function_view(lock, handler))


def create_drf_method_view(lock, handler):
    return create_method_view(lock, handler, APIView)


def create_drf_viewset(lock, handler):
    class LockedView(ViewSet):
        @lock
        def create(self, request, **kwargs):
            return handler(request)

    return LockedView.as_view({"post": "create"})


def create_async_function_view(lock, handler):
    @lock
    async def handle_request(request, **kwargs):
        return await sync_to_async(handler)(request)

    return handle_request


def create_async_method_view(lock, handler):
    class LockedView(View):
        @lock
        async def post(self, request, **kwargs):
            return await sync_to_async(handler)(request)

    return LockedView.as_view()


def create_async_dispatch_view(lock, handler):
    @method_decorator(lock, name="dispatch")
    class LockedView(View):
        async def post(self, request, **kwargs):
            return await sync_to_async(handler)(request)

    return LockedView.as_view()


SYNC = [
    create_function_view,
    create_method_view,
    create_dispatch_view,
    create_wrapped_class_view,
    create_drf_function_view,
    create_drf_method_view,
    create_drf_viewset,
]
ASYNC = [create_async_function_view, create_async_method_view, create_async_dispatch_view]

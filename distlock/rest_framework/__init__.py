"""Mixins for the generic views and viewsets of Django REST framework."""

from . import _schema
from ._mixins import IdempotentCreateMixin, LockedObjectMixin

__all__ = ["IdempotentCreateMixin", "LockedObjectMixin"]

_schema.install()

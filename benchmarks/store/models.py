from datetime import datetime

from django.db import models

from distlock.models import LockableMixin


class Product(models.Model):
    """A product without `LockableMixin`, whose `save()` would mask a mutual exclusion violation."""

    stock: models.IntegerField[int, int] = models.IntegerField()

    def __str__(self) -> str:
        return f"Product {self.pk}"


class LockableProduct(LockableMixin, Product):
    class Meta:
        proxy = True


def create_attributes() -> dict[str, object]:
    return {"colours": ["red", "blue"], "size": {"height": 20, "width": 15}, "brand": "Acme"}


class Article(models.Model):
    """A model with typical fields, including a mutable JSON value."""

    stock: models.IntegerField[int, int] = models.IntegerField()
    name: models.TextField[str, str] = models.TextField(default="Kettle")
    updated_at: models.DateTimeField[datetime, datetime] = models.DateTimeField(auto_now=True)
    attributes = models.JSONField(default=create_attributes)

    def __str__(self) -> str:
        return self.name


class LockableArticle(LockableMixin, Article):
    class Meta:
        proxy = True


class Sale(models.Model):
    product: models.ForeignKey[Product, Product] = models.ForeignKey(Product, models.CASCADE)

    def __str__(self) -> str:
        return f"Sale {self.pk}"


class RunResult(models.Model):
    """The stored result of the handwritten equivalent of `run_once`."""

    id: models.TextField[str, str] = models.TextField(primary_key=True)
    result = models.JSONField()

    def __str__(self) -> str:
        return self.id

"""Measures a `LockableMixin` model's time relative to a plain model's on the same table."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from ..definitions import RedisEndpoint, Sample
from ..meters import measure_medians
from ..store.models import Article, LockableArticle, LockableProduct, Product

ROW_COUNT = 1000
FIRST_PK = 1_000_000


def measure_mixin_costs(endpoint: RedisEndpoint, seconds: float) -> Sample:
    metrics = {}
    pairs: dict[str, Any] = {
        "small": (Product, LockableProduct),
        "json": (Article, LockableArticle),
    }
    for size, models in pairs.items():
        rows = models[0].objects.filter(pk__gte=FIRST_PK)
        rows.bulk_create(models[0](pk=FIRST_PK + index, stock=0) for index in range(ROW_COUNT))
        for name, prepare in {"load": _prepare_load, "save": _prepare_save}.items():
            plain, mixin = measure_medians([*map(prepare, models)], seconds / 4, perf_counter)
            metrics[f"{name}-{size}"] = mixin / plain
        rows.delete()
    return Sample(metrics)


def _prepare_load(model: Any) -> Callable[[], object]:
    return lambda: list(model.objects.filter(pk__gte=FIRST_PK))


def _prepare_save(model: Any) -> Callable[[], object]:
    instance = model.objects.get(pk=FIRST_PK + model._meta.proxy)

    def save_instance() -> None:
        instance.stock += 1
        instance.save()

    return save_instance

"""An ETag has the form "<version>.<content hash>".

If-Match compares only the version, which is the same for every serializer and renderer. The
content hash keeps If-None-Match correct when related data in the response changes.
"""

import json
import re
from datetime import UTC, datetime
from decimal import Decimal
from hashlib import blake2b
from typing import Any

from django.db.models import Field, Model
from django.http import HttpRequest
from django.template.response import SimpleTemplateResponse
from django.utils.crypto import salted_hmac
from django.utils.translation import gettext as _

_TAG = re.compile(r'(?:W/)?"([^"\s]*)"')
_TAG_LIST = re.compile(rf"[\s,]*{_TAG.pattern}(?:\s*,[\s,]*{_TAG.pattern})*[\s,]*")


class PreconditionError(Exception):
    """A failed If-Match check. `args` are the response's status, error code and message."""


def parse_if_match(request: HttpRequest) -> set[str] | None:
    """Return the versions in the If-Match header of `request`, or `None` to match any version."""
    header = request.META.get("HTTP_IF_MATCH")
    if header is None or header.strip() == "*":
        return None
    if not _TAG_LIST.fullmatch(header):
        message = _("If-Match must be * or a list of ETags, each with its double quotes.")
        raise PreconditionError(400, "if_match_invalid", message)
    # A weak tag is accepted, since GZipMiddleware and proxies weaken the ETag when they compress.
    return {tag.partition(".")[0] for tag in _TAG.findall(header)}


def create_mismatch_error() -> PreconditionError:
    message = _("This has changed since the version in If-Match. Load it again.")
    return PreconditionError(412, "precondition_failed", message)


def get_row_state(instance: Model) -> list[object]:
    """Return the field values of `instance`, including many-to-many fields that DRF can write."""
    if deferred := instance.get_deferred_fields():
        instance.refresh_from_db(fields=deferred)
    values: list[object] = [
        _get_field_state(field, instance) for field in instance._meta.concrete_fields
    ]
    for relation in instance._meta.many_to_many:
        through = getattr(relation.remote_field, "through", None)
        if through and through._meta.auto_created:
            # Query the through table, since the related manager's prefetched rows may be filtered.
            links = through._base_manager.using(instance._state.db)
            links = links.filter(**{relation.m2m_field_name(): instance.pk})
            values.append(sorted(links.values_list(relation.m2m_reverse_name(), flat=True)))
    return values


def _get_field_state(field: Field[Any, Any], instance: Model) -> object:
    """Return the value of `field` on `instance`, normalized to be equal after a reload."""
    value = field.value_from_object(instance)
    if isinstance(value, datetime) and value.tzinfo:
        return value.astimezone(UTC)
    if isinstance(value, Decimal):
        return value.as_integer_ratio() if value.is_finite() else value
    if value is None or isinstance(value, str | int | float):
        return value
    return field.value_to_string(instance)


def hash_state(state: object) -> str:
    """Return a keyed hash of `state`, so that a client cannot brute-force a hidden field."""
    # PostgreSQL reorders JSON keys. The first `dumps` converts the keys to sortable strings.
    text = json.dumps(json.loads(json.dumps(state, default=str)), sort_keys=True)
    return salted_hmac("distlock.etag", text, algorithm="sha256").hexdigest()[:32]


def set_etag(response: SimpleTemplateResponse, version: str) -> None:
    def append_content_hash(rendered: SimpleTemplateResponse) -> None:
        rendered["ETag"] = f'"{version}.{blake2b(rendered.content, digest_size=8).hexdigest()}"'

    response["ETag"] = f'"{version}"'
    response.add_post_render_callback(append_content_hash)

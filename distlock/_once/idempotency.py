"""Implements the IETF draft of the Idempotency-Key header.

A record's name consists of its client and key. If version 0.2.0 would use another name, or the
credential may be replaced, the shared name is also locked and gets a *marker*: a record without a
response. A request is rejected if it finds a marker that its own client may have created.
"""

import re
from http import HTTPMethod

from django.contrib.sessions.backends.base import SessionBase
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _

from distlock._conf.options import Options
from distlock._lock import create_lock_for
from distlock._logging import logger
from distlock._requests import get_django_request
from distlock._views.openapi import LOCK_STATUSES, OperationSchema
from distlock._views.responses import create_rejection

from . import run_records, runs
from .clients import Client, identify_client
from .fingerprints import hash_parts, hash_request
from .responses import REPLAYED_HEADER, RequestRun, get_metadata
from .run_records import StoredRecord

HEADER = "Idempotency-Key"
MAX_KEY_LENGTH = 255
SAFE_METHODS = {"GET", "HEAD", "OPTIONS", "TRACE"}
TEMPLATE = "idempotency-key:{sender}:{key}"
#: A client may retry these statuses with the same key, and expect a different result.
TRANSIENT_STATUSES = {401, 403, 408, 409, 425, 429}

#: The fingerprint of a marker. No request has this fingerprint, so version 0.2.0 returns 422.
_MARKER = "marker"
_STRING = r'"((?:[^"\\]|\\["\\])*)"'
#: An RFC 9651 string item with its parameters.
_ITEM = re.compile(rf'{_STRING}((?:; *[a-z*][a-z0-9_.*-]*(?:=(?:%?{_STRING}|[^;", ]+))?)*)')


def create_schema(required: bool) -> OperationSchema:
    header = {
        "name": HEADER,
        "description": "A unique value, such as a UUID. A retry with it gets the first response.",
        "required": required,
        "schema": {"type": "string", "maxLength": MAX_KEY_LENGTH},
    }
    statuses = {
        400: "The request is invalid. For its key: `idempotency_key_missing` or "
        "`idempotency_key_too_long`.",
        422: "The key has been used for another request: `idempotency_key_reused` or "
        "`idempotency_key_ambiguous`.",
    }
    return OperationSchema(
        statuses | LOCK_STATUSES,
        [header],
        {REPLAYED_HEADER: "`true` if this is the stored response of an earlier request."},
        HTTPMethod.__members__.keys() - SAFE_METHODS,
    )


def parse_key(request: HttpRequest) -> tuple[str, str]:
    """Return the Idempotency-Key of `request`, and the same key as version 0.2.0 parses it."""
    header: str = request.headers.get(HEADER, "").strip()
    if not (item := _ITEM.fullmatch(header)):
        return header, header
    key = re.sub(r"\\(.)", r"\1", item[1])
    return key, header if item[2] else key


def reject_invalid_key(request: HttpRequest, key: str) -> HttpResponse | None:
    if not key.strip():
        message = _("This request needs an Idempotency-Key header.")
        return create_rejection(request, 400, "idempotency_key_missing", message)
    if len(key) > MAX_KEY_LENGTH:
        message = _("An Idempotency-Key can have 255 characters at most.")
        return create_rejection(request, 400, "idempotency_key_too_long", message)
    return None


class IdempotentRequest(RequestRun):
    """One request with an Idempotency-Key. The constructor reads the request body."""

    def __init__(
        self, request: HttpRequest, client: Client, options: Options, keep: float | None, label: str
    ) -> None:
        self._client, (self._key, legacy_key) = client, parse_key(request)
        own_name = TEMPLATE.format(sender=client.sender, key=self._key)
        names = [own_name, TEMPLATE.format(sender=client.legacy_sender, key=legacy_key)]
        if client.parent_sender:
            names.append(TEMPLATE.format(sender=client.parent_sender, key=self._key))
        super().__init__(create_lock_for(names, options, TEMPLATE, label), keep, request, label)
        self._record_names = (own_name,)
        self._marker_names = [name for name in dict.fromkeys(names) if name != own_name]
        self.fingerprint, self._content_hash = hash_request(request)
        self.metadata["content_hash"] = self._content_hash
        #: The result of `select_record`, if that record may belong to another client.
        self._ambiguous_record: StoredRecord | None = None
        if client.user_pk is not None:
            self.user = f"user {client.user_pk}"

    def find_record(self) -> StoredRecord | None:
        stored = super().find_record()
        # The record key includes the tenant's schema, and the alias identifies its database.
        key_hash = hash_parts([self._alias, self._keys[0]])
        vars(get_django_request(self.request))["idempotency_key"] = key_hash
        return stored

    def is_recorded_status(self, status: int) -> bool:
        return status < 500 and status not in TRANSIENT_STATUSES

    def get_keys(self) -> list[str]:
        names = [*self._record_names, *self._marker_names]
        return [runs.get_record_key(self.get_stored_names([name])) for name in names]

    def select_record(self) -> StoredRecord | None:
        records = list(map(self.get_record, self._keys))
        if (own_record := records[0]) and own_record.fingerprint != _MARKER:
            return own_record
        for stored in filter(None, records):
            if stored.fingerprint == _MARKER:
                content_hash, _, sender = stored.result.decode().partition(" ")
                is_ambiguous = content_hash == self._content_hash and sender != self._client.sender
            elif metadata := get_metadata(stored.result):
                is_same_request = metadata.get("content_hash") == self._content_hash
                is_ambiguous = is_same_request and self._client.parent_sender is not None
            elif self._client.owns_legacy_records() and stored is records[1]:
                return stored
            else:
                is_ambiguous = True
            if is_ambiguous:
                self._ambiguous_record = stored
                return stored
        return None

    def add_records(self, stored: StoredRecord) -> list[str]:
        own_key, *marker_keys = self._keys
        if (marker := self.get_record(own_key)) and marker.fingerprint == _MARKER:
            run_records.delete_record(self._alias, own_key)
        self.insert_record(own_key, self._names, stored)
        client = self._client
        data = f"{self._content_hash} {client.sender}" if client.parent_sender else ""
        for key, name in zip(marker_keys, self._marker_names, strict=True):
            if not self.get_record(key):
                names = self.get_stored_names([name])
                self.insert_record(key, names, StoredRecord(_MARKER, data.encode()))
        if (sender := self._get_next_sender()) == client.sender:
            return [own_key]
        names = self.get_stored_names([TEMPLATE.format(sender=sender, key=self._key)])
        run_records.delete_record(self._alias, next_key := runs.get_record_key(names))
        self.insert_record(next_key, names, stored)
        return [own_key, next_key]

    def replay(self, stored: StoredRecord) -> object:
        if stored is self._ambiguous_record:
            logger.warning(
                "%s refused an Idempotency-Key that was used with other credentials, or before "
                "the upgrade from 0.2.0. Pass scope to @idempotent to identify the client.",
                self._label,
            )
            message = _("This Idempotency-Key has been used, possibly with other credentials.")
            return create_rejection(self.request, 422, "idempotency_key_ambiguous", message)
        if content_hash := get_metadata(stored.result).get("content_hash"):
            is_same_request = content_hash == self._content_hash
        else:
            is_same_request = stored.fingerprint == self.fingerprint
        if not is_same_request:
            message = _("This Idempotency-Key has been used for a different request.")
            return create_rejection(self.request, 422, "idempotency_key_reused", message)
        return super().replay(stored)

    def _get_next_sender(self) -> str:
        """Return the sender of a retry, which changes if the view logs in or creates a session."""
        session = getattr(self.request, "session", None)
        if self._client.is_scoped or not (isinstance(session, SessionBase) and session.modified):
            return self._client.sender
        if not (session.session_key or session.is_empty()):
            session.save()
        return identify_client(self.request, session.session_key).sender

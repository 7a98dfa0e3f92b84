"""Identifies the client of an Idempotency-Key. Other authentication schemes require `scope`."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db.models import ForeignKey, Model
from django.http import HttpRequest

from .fingerprints import hash_parts

#: JWT and OpenID Connect claims that describe one token, and not its client.
_TOKEN_CLAIMS = {"exp", "iat", "nbf", "jti", "auth_time", "nonce", "at_hash", "sid", "token_type"}
#: Headers that a view may authenticate itself. Django's error reports hide the same names.
_CREDENTIAL_HEADER = re.compile(r"HTTP_.*(API|AUTH|TOKEN|KEY|SECRET|PASS)")


@dataclass(frozen=True)
class Client:
    #: The client's part of a record name. Credentials are hashed.
    sender: str
    #: The value of `sender` in 0.2.0. Several clients may share it.
    legacy_sender: str
    #: The primary key of the client's user, or `None`.
    user_pk: object = None
    #: The sender shared by all of the client's credentials, if a new credential changes `sender`.
    parent_sender: str | None = None
    #: Returns whether only this client can have created a record under `legacy_sender`.
    owns_legacy_records: Callable[[], bool] = lambda: False
    #: Whether `scope` identified the client.
    is_scoped: bool = False


def identify_by_scope(request: HttpRequest, parts: Iterable[str]) -> Client:
    sender = f"scope:{hash_parts(parts)}"
    return Client(sender, _get_legacy_sender(request), _get_user_pk(request), is_scoped=True)


def identify_client(request: HttpRequest, session_key: str | None = None) -> Client:
    """Return the client of `request`. `session_key` overrides the request's session cookie."""
    legacy_sender = _get_legacy_sender(request, session_key)
    user, auth = _get_user(request), getattr(request, "auth", None)
    if user is None and auth is None:
        if getattr(request, "successful_authenticator", None):
            raise _create_scope_error("neither request.user nor request.auth is set")
        return _identify_anonymous(request, legacy_sender)
    if _is_user_model(auth.__class__) and (user is None or user == auth):
        user, auth = auth, None  # Ninja stores the user in request.auth

    user_pk, parts, is_stable = getattr(user, "pk", None), list[str](), True
    if user is not None and user_pk is None:
        raise _create_scope_error("request.user has no pk")
    if user is not None and not _is_user_model(user.__class__):
        parts.append(f"{user.__class__.__module__}.{user.__class__.__qualname__}")
    has_other_clients: Callable[[], bool] = lambda: bool(parts)  # noqa: E731
    if isinstance(auth, Model) and not auth._state.adding:
        owner = _get_owner_field(auth, user)
        if owner and user is None:
            user_pk = getattr(auth, owner.attname)
        if lookup := _get_client_lookup(auth, owner):
            parts.append(ascii([auth._meta.label_lower, *map(str, lookup.values())]))
            is_stable = owner is None or "pk" not in lookup  # a user's token may be replaced
            if owner:
                has_other_clients = partial(_has_other_clients, auth, owner, lookup)
    elif user is not None and isinstance(claims := getattr(auth, "payload", auth), Mapping):
        if text := _serialize_claims(claims, user_pk):
            parts.append(text)
            is_stable = False  # an unrecognized claim may differ in each token
    elif auth is not None:
        raise _create_scope_error(f"request.auth is a {type(auth).__name__}")

    user_sender = f"user:{user_pk}"
    is_only_user = not parts and ":" not in str(user_pk)
    has_header = "Authorization" in request.headers
    return Client(
        user_sender if is_only_user else f"auth:{hash_parts([user_sender, *parts])}",
        legacy_sender,
        user_pk,
        None if is_stable else user_sender,
        lambda: not has_other_clients() if legacy_sender.startswith("user:") else has_header,
    )


def _identify_anonymous(request: HttpRequest, legacy_sender: str) -> Client:
    ignored = {"HTTP_AUTHORIZATION", "HTTP_IDEMPOTENCY_KEY", settings.CSRF_HEADER_NAME}
    headers = sorted(
        f"{name} {value}"
        for raw_name, value in request.META.items()
        if _CREDENTIAL_HEADER.match(name := raw_name.upper()) and name not in ignored
    )
    if not headers:
        return Client(legacy_sender, legacy_sender, owns_legacy_records=lambda: True)
    sender = f"auth:{hash_parts([legacy_sender, *headers])}"
    return Client(sender, legacy_sender, parent_sender=legacy_sender)


def _get_user(request: HttpRequest) -> object:
    user = getattr(request, "user", None)
    return user if getattr(user, "is_authenticated", True) else None


def _get_user_pk(request: HttpRequest) -> object:
    return getattr(_get_user(request), "pk", None)


def _get_legacy_sender(request: HttpRequest, session_key: str | None = None) -> str:
    if (user_pk := _get_user_pk(request)) is not None:
        return f"user:{user_pk}"
    credentials = (
        request.headers.get("Authorization")
        or session_key
        or request.COOKIES.get(settings.SESSION_COOKIE_NAME)
    )
    return f"client:{hash_parts([credentials])}" if credentials else "anonymous:"


def _is_user_model(candidate: type) -> bool:
    try:
        return issubclass(candidate, apps.get_model(settings.AUTH_USER_MODEL))
    except LookupError:  # django.contrib.auth is not installed
        return False


def _get_foreign_keys(row: Model) -> list[ForeignKey[Any, Any]]:
    """Return the foreign keys of `row` that are not null."""
    fields = [field for field in row._meta.concrete_fields if isinstance(field, ForeignKey)]
    return [field for field in fields if getattr(row, field.attname) is not None]


def _get_owner_field(credential: Model, user: object) -> ForeignKey[Any, Any] | None:
    """Return the foreign key from `credential` to `user`, or to any user if `user` is `None`."""
    user_pk = getattr(user, "pk", None)
    for field in _get_foreign_keys(credential):
        is_to_user = _is_user_model(field.related_model) and field.target_field.primary_key
        if is_to_user and (user is None or getattr(credential, field.attname) == user_pk):
            return field
    return None


def _get_client_lookup(credential: Model, owner: ForeignKey[Any, Any] | None) -> dict[str, object]:
    """Return the filter for the client of `credential`, or {} if `owner` identifies the client."""
    if owner and owner.unique:
        return {}
    references = {
        field.attname: getattr(credential, field.attname)
        for field in _get_foreign_keys(credential)
        if not field.unique
    }
    # A refresh replaces an OAuth access token, but keeps its application, user and tenant.
    return references if "application_id" in references else {"pk": credential.pk}


def _has_other_clients(
    credential: Model, owner: ForeignKey[Any, Any], lookup: dict[str, object]
) -> bool:
    rows = credential._meta.base_manager.using(credential._state.db)
    owned = rows.filter(**{owner.attname: getattr(credential, owner.attname)})
    return owned.exclude(**lookup).exists()


def _serialize_claims(claims: Mapping[str, object], user_pk: object) -> str:
    """Return as JSON the `claims` that identify the client beyond `user_pk`, or else ""."""
    client_claims = {
        name: value
        for name, value in claims.items()
        if name not in _TOKEN_CLAIMS
        and not (name in ("sub", "user_id") and str(value) == str(user_pk))
    }
    return json.dumps(client_claims, sort_keys=True, default=str) if client_claims else ""


def _create_scope_error(cause: str) -> ImproperlyConfigured:
    return ImproperlyConfigured(
        f"@idempotent cannot identify the authenticated client, because {cause}. Pass a scope "
        "that differs for each client and stays the same when its token is refreshed, such as "
        'scope="{request.user.pk}" or scope=lambda request: request.auth.client_id.'
    )

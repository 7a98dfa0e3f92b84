"""Request hashes, which determine whether a request is a retry of an earlier request."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from hashlib import blake2b
from io import SEEK_END, BytesIO
from operator import itemgetter
from shutil import copyfileobj
from tempfile import SpooledTemporaryFile
from typing import IO, Any
from urllib.parse import parse_qsl
from weakref import finalize

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured, RequestDataTooBig
from django.core.files.uploadedfile import UploadedFile
from django.core.files.uploadhandler import TemporaryFileUploadHandler
from django.http import HttpRequest, RawPostDataException
from django.http.multipartparser import MultiPartParser, MultiPartParserError
from django.utils.datastructures import MultiValueDict

from distlock._redis.commands import encode
from distlock._requests import get_django_request, is_drf_request

_FORM, _MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
_UNROUNDED = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
_CHUNK_SIZE = 65536

Part = str | bytes | IO[bytes]


def hash_parts(parts: Iterable[Part]) -> str:
    digest = blake2b(digest_size=16)
    for part in parts:
        data = encode(part) if isinstance(part, str) else part
        stream = BytesIO(data) if isinstance(data, bytes) else data
        digest.update(b"%d:" % stream.seek(0, SEEK_END))
        stream.seek(0)
        while chunk := stream.read(_CHUNK_SIZE):
            digest.update(chunk)
        stream.seek(0)
    return digest.hexdigest()


def hash_request(request: HttpRequest) -> tuple[str, str]:
    """Return the exact hash and the content hash of `request`, whose body remains readable.

    Version 0.2.0 stores the exact hash. The content hash ignores formatting and field order.
    """
    exact, content = _read_body(request)
    method, request = request.method, get_django_request(request)
    # Include the host: two tenants may have equal user keys. Ninja's test client sends no host.
    host = request.get_host() if request.META.keys() & {"HTTP_HOST", "SERVER_NAME"} else ""
    query = _parse_form(request.META.get("QUERY_STRING", ""))
    return (
        hash_parts([f"{method} {host}{request.get_full_path()}", *exact]),
        hash_parts([ascii([method, host, request.path, query, content])]),
    )


def _read_body(request: HttpRequest) -> tuple[list[Part], object]:
    """Return the body of `request` in two forms: parts for the exact hash, and canonical data."""
    http_request = get_django_request(request)
    media_type = http_request.content_type or ""
    is_multipart = media_type == _MULTIPART
    is_json = media_type == "application/json" or media_type.endswith("+json")
    if is_multipart and is_drf_request(request):
        return _read_forms([request.data])
    if is_multipart and request.method == "POST":
        return _read_forms([request.POST, request.FILES])
    try:
        body = _open_body(http_request, prefer_bytes=is_json or media_type in (_FORM, _MULTIPART))
    except RawPostDataException:
        if is_drf_request(request):  # DRF has parsed the body, for example in a permission check
            return [json.dumps(request.data, default=str)], _canonicalize(request.data)
        if is_multipart and (request.POST or request.FILES):  # Ninja's middleware parses a PUT
            return _read_forms([request.POST, request.FILES])
        raise ImproperlyConfigured(
            "@idempotent cannot hash a request whose stream has been read. Use request.body in "
            "the middleware or decorator that reads it, or read the stream in the view."
        ) from None
    if is_multipart:
        content = _parse_multipart(http_request, BytesIO(body) if isinstance(body, bytes) else body)
        if isinstance(body, bytes) and http_request.content_params:
            body = body.replace(encode(http_request.content_params.get("boundary", "")), b"")
        return [body], content or hash_parts([body])
    if isinstance(body, bytes) and media_type == _FORM:
        return [body], _parse_form(body.decode("latin-1"))
    if isinstance(body, bytes) and is_json:
        with suppress(ValueError, ArithmeticError, RecursionError):
            return [body], _canonicalize(json.loads(body, parse_float=Decimal))
    return [body], ("bytes", hash_parts([body]))


def _open_body(request: Any, prefer_bytes: bool) -> bytes | IO[bytes]:
    """Return the body of `request` as bytes, or as a seekable stream shared with `request`.

    Django cannot rewind a request, so this function replaces the private `request._stream`.
    """
    if prefer_bytes or hasattr(request, "_body") or request._read_started:
        with suppress(RequestDataTooBig):
            return bytes(request.body)
    if not request._stream.seekable():  # under ASGI, `_stream` is already a file
        spool = SpooledTemporaryFile(  # noqa: SIM115
            settings.FILE_UPLOAD_MAX_MEMORY_SIZE or 1, dir=settings.FILE_UPLOAD_TEMP_DIR
        )
        close_spool, close_request = finalize(request, spool.close), request.close
        request.close = lambda: (close_spool(), close_request())
        copyfileobj(request, spool)
        request._stream, request._read_started = spool, False
    stream: IO[bytes] = request._stream
    stream.seek(0)
    return stream


def _read_forms(forms: list[Any]) -> tuple[list[Part], object]:
    """Return the hash parts and content of `forms`, without the random multipart boundary."""
    if not all(isinstance(form, MultiValueDict) for form in forms):  # a custom DRF parser
        content = _canonicalize(forms)
        return [ascii(content)], content
    exact: list[Part] = []
    fields = []
    for name, values in sorted([p for form in forms for p in form.lists()], key=itemgetter(0)):
        for value in values:
            fields.append((name, canonical := _canonicalize(value)))
            is_file = isinstance(value, UploadedFile)
            exact += [name, f"{value.name} {canonical[1]}" if is_file else str(value)]
    return exact, fields


def _parse_multipart(request: HttpRequest, stream: Any) -> object:
    """Return the multipart fields in `stream`, or `None` if `stream` is malformed."""
    try:
        handlers = [TemporaryFileUploadHandler()]
        fields, files = MultiPartParser(request.META, stream, handlers, request.encoding).parse()
    except MultiPartParserError:
        return None
    finally:
        stream.seek(0)
    try:
        return _read_forms([fields, files])[1]
    finally:
        for _, uploads in files.lists():
            for upload in uploads:
                upload.close()


def _parse_form(text: str) -> list[tuple[str, str]]:
    """Return the pairs in `text`, stably sorted by name. Latin-1 keeps every byte distinct."""
    return sorted(parse_qsl(text, keep_blank_values=True, encoding="latin-1"), key=itemgetter(0))


def _canonicalize(value: object) -> Any:
    """Return a form of the parsed body `value` whose `ascii()` is the same for equal bodies."""
    if isinstance(value, UploadedFile):
        digest = blake2b()
        for chunk in value.chunks():
            digest.update(chunk)
        value.seek(0)
        return "file", digest.hexdigest()
    if isinstance(value, Mapping):
        items = value.lists() if isinstance(value, MultiValueDict) else value.items()
        return {key: _canonicalize(item) for key, item in sorted(items, key=lambda p: str(p[0]))}
    if isinstance(value, list):
        return list(map(_canonicalize, value))
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return Decimal(value).normalize(_UNROUNDED)
    return value

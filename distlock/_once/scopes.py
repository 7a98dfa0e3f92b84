"""`@idempotent(scope=...)`: a template or callable that identifies the client."""

from collections.abc import Callable, Sequence
from inspect import Parameter
from uuid import UUID

from django.db.models import Model

from distlock._conf.names import get_instance_lock_name
from distlock._runner import Call, DecoratedFunction
from distlock._templates import BlankValueError, MissingValueError, get_signature

ScopeValue = str | int | UUID | Model
ScopeSource = str | Callable[..., ScopeValue | Sequence[ScopeValue]]


def parse_scope(
    source: ScopeSource, decorated: DecoratedFunction
) -> Callable[[Call], Sequence[str]]:
    """Compile `source` to a function that returns the strings that identify a call's client."""
    if isinstance(source, str):
        resolve, instance = decorated.create_resolver(source).resolve_name, decorated.bound_instance
        return lambda call: resolve(call.args, call.kwargs, instance).texts or [source]
    if not callable(source):
        raise TypeError(f"scope must be a template or a callable, not {source!r}.")
    kinds = [parameter.kind for parameter in get_signature(source).parameters.values()]
    takes_only_request = len(kinds) == 1 and kinds[0] <= Parameter.POSITIONAL_OR_KEYWORD

    def call_source(call: Call) -> Sequence[str]:
        result = source(call.request) if takes_only_request else source(*call.args, **call.kwargs)
        values = result if isinstance(result, list | tuple) and result else [result]
        return list(map(_convert_to_text, values))

    return call_source


def _convert_to_text(value: object) -> str:
    if value is None:
        raise MissingValueError("scope returned None, so unrelated clients would share it.")
    if isinstance(value, Model):
        return get_instance_lock_name(value)
    if isinstance(value, bool) or not isinstance(value, str | int | UUID):
        raise TypeError(
            "scope must return text, an integer, a UUID, a saved model instance or a tuple of "
            f"these, not {value.__class__.__name__}."
        )
    if not (text := str(value)).strip():
        raise BlankValueError("scope returned a blank value, so unrelated clients would share it.")
    return text

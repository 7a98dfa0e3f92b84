"""Records each session's baseline: its data as last loaded or saved.

A locked view compares the data with the baseline to find the request's own changes. Middleware may
change the data before any lock is acquired, and Django has no hook for a session's load or save.
"""

import pickle
from copy import deepcopy
from functools import cache, wraps
from typing import Any

from django.contrib.sessions.backends.base import SessionBase

SessionData = dict[str, object]

_IMMUTABLE_TYPES = frozenset({str, int, float, bool, type(None)})


def get_data(session: SessionBase) -> SessionData:
    """Return the current data of `session`, without loading it."""
    return getattr(session, "_session_cache", {})


def get_baseline(session: SessionBase) -> SessionData:
    baseline: SessionData = getattr(session, "_distlock_stored", {})
    pickled = getattr(session, "_distlock_pickled", None)
    return baseline | pickle.loads(pickled) if pickled else baseline


def set_baseline(session: SessionBase, data: SessionData) -> None:
    """Store a snapshot of `data` on `session`. Every request runs this, so avoid `deepcopy`."""
    baseline, pickled = dict(data), None
    if not _IMMUTABLE_TYPES.issuperset(map(type, baseline.values())):
        mutable = {key: value for key, value in data.items() if type(value) not in _IMMUTABLE_TYPES}
        try:
            pickled = pickle.dumps(mutable)
        except pickle.PicklingError, TypeError, AttributeError:
            baseline = deepcopy(baseline)
    session._distlock_stored, session._distlock_pickled = baseline, pickled  # type: ignore[attr-defined]


@cache
def install() -> None:
    base: Any = SessionBase
    original_init = base.__init__
    original_get, original_aget = base._get_session, base._aget_session

    @wraps(original_init)
    def init_session(session: SessionBase, session_key: str | None = None) -> None:
        _patch_save(session.__class__)
        original_init(session, session_key)

    def get_session(session: SessionBase, no_load: bool = False) -> object:
        session.accessed = True
        try:
            return session._session_cache  # type: ignore[attr-defined]
        except AttributeError:
            pass
        set_baseline(session, data := original_get(session, no_load))
        return data

    async def aget_session(session: SessionBase, no_load: bool = False) -> object:
        session.accessed = True
        if (data := getattr(session, "_session_cache", None)) is None:
            set_baseline(session, data := await original_aget(session, no_load))
        return data

    base.__init__, base._session = init_session, property(get_session)
    base._get_session, base._aget_session = get_session, aget_session


@cache
def _patch_save(store_class: Any) -> None:
    """Make `store_class` update the baseline on save, so a request never conflicts with itself."""
    original_save, original_asave = store_class.save, store_class.asave

    @wraps(original_save)
    def save(session: SessionBase, *args: object, **kwargs: object) -> object:
        result = original_save(session, *args, **kwargs)
        set_baseline(session, get_data(session))
        return result

    @wraps(original_asave)
    async def asave(session: SessionBase, *args: object, **kwargs: object) -> object:
        result = await original_asave(session, *args, **kwargs)
        set_baseline(session, get_data(session))
        return result

    store_class.save, store_class.asave = save, asave

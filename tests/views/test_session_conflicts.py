"""A session change under a view's lock is either saved or rejected with an error."""

from importlib import import_module
from time import time

import pytest
from django.contrib.auth import login
from django.contrib.sessions.backends.base import SessionBase
from django.db import connection, transaction
from django.http import Http404, HttpResponse

from distlock import LockError, distributed_lock, idempotent
from distlock.testing import unavailable
from scripts.lib.waiting import wait_until
from tests.support import views

pytestmark = pytest.mark.django_db(transaction=True)

lock = distributed_lock("session:{request.session.session_key}")


@pytest.fixture(params=["db", "cached_db", "cache"])
def load_session(request, client, settings):
    """Return a function that loads the client's session into a new `SessionStore`."""
    settings.SESSION_ENGINE = f"django.contrib.sessions.backends.{request.param}"
    session = client.session
    session["count"] = 0
    session.save()
    return lambda: import_module(settings.SESSION_ENGINE).SessionStore(session.session_key)


def save_changes(session, **changes):
    session.update(changes)
    session.save()


def increment_count(request):
    request.session["count"] += 1
    return HttpResponse()


@pytest.mark.parametrize("concurrent_count", [1, 5])
def test_conflict_before_view_returns_409(client, serve, load_session, caplog, concurrent_count):
    def process_request(request):
        increment_count(request)
        save_changes(load_session(), count=concurrent_count)
        return handle_request(request)

    @lock
    def handle_request(request) -> HttpResponse:
        pytest.fail("The view must not be called.")

    serve(process_request)
    assert client.post("/").status_code == 409
    assert load_session()["count"] == concurrent_count
    assert "['count']" in caplog.text and "inside the locked view" in caplog.text


def test_conflict_after_view_raises_lock_error_with_hint(client, serve, load_session):
    def process_request(request):
        lock(lambda request: HttpResponse())(request)
        save_changes(load_session(), count=5)
        return increment_count(request)

    serve(process_request)
    with pytest.raises(LockError, match="inside the locked view") as exc_info:
        client.post("/")
    assert (exc_info.value.after_commit, load_session()["count"]) == (True, 5)


def test_timestamps_and_django_internal_keys_do_not_conflict(client, serve, load_session):
    now = int(time())
    request_changes = {
        "seen": now,
        "seen_at": "2030-01-01T00:00:02",
        "_messages": "a",
        "language": "de",
    }

    def process_request(request):
        request.session.update(request_changes)
        save_changes(
            load_session(), seen=now - 1, seen_at="2030-01-01", _messages="b", language="de"
        )
        return lock(increment_count)(request)

    serve(process_request)
    client.post("/")
    assert dict(load_session().items()) == request_changes | {"count": 1}


@pytest.mark.parametrize("method_name", ["save", "cycle_key"])
def test_save_by_same_request_does_not_conflict(client, serve, load_session, method_name):
    def process_request(request):
        increment_count(request)
        getattr(request.session, method_name)()
        lock(increment_count)(request)
        getattr(request.session, method_name)()
        return increment_count(request)

    serve(process_request)
    client.post("/")
    assert client.session["count"] == 3


def test_session_saves_are_tracked_before_first_lock():
    class Store(SessionBase):
        def save(self, must_create=False):
            pass

    save_changes(session := Store(), count=1)
    assert session._distlock_stored == {"count": 1}


def test_late_change_is_merged_when_redis_is_unavailable(client, serve, load_session):
    def process_request(request):
        response = lock(increment_count)(request)
        save_changes(load_session(), count=5)
        with unavailable():
            save_changes(request.session, late=True)
        assert load_session()["late"]
        return response

    serve(process_request)
    client.post("/")
    assert dict(load_session().items()) == {"count": 5, "late": True}


def test_holder_preserves_changes_saved_without_lock(client, serve, load_session):
    serve(lock(lambda request: save_changes(load_session(), other=1) or increment_count(request)))
    client.post("/")
    assert dict(load_session().items()) == {"count": 1, "other": 1}


def increment_and_raise(request):
    increment_count(request)
    raise Http404


def test_conflict_after_request_rollback_raises_lock_error(
    client, serve, load_session, settings, monkeypatch
):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.create_concurrent_save_middleware"]
    serve(views.create_method_view(lock, increment_and_raise))
    with pytest.raises(LockError, match="ATOMIC_REQUESTS"):
        client.post("/")


def create_concurrent_save_middleware(get_response):
    def process_request(request):
        response = get_response(request)
        save_changes(type(request.session)(request.session.session_key), count=5)
        return response

    return process_request


def test_session_save_is_repeated_after_outer_rollback(
    client, serve, load_session, atomic_requests
):
    serve(idempotent()(lock(lambda request: increment_count(request) and HttpResponse(status=429))))
    assert client.post("/", headers={"Idempotency-Key": "k"}).status_code == 429
    assert load_session()["count"] == 1


def test_session_deleted_during_view_is_not_recreated(client, serve, load_session):
    serve(lock(lambda request: load_session().delete() or increment_count(request)))
    assert client.post("/").status_code == 400
    assert dict(load_session().items()) == {}


@pytest.mark.skipif(connection.vendor != "postgresql", reason="Requires pg_locks.")
def test_merge_waits_for_concurrent_session_row_update(client, serve, in_thread):
    save_changes(session := client.session, count=0)
    serve(lock(increment_count))

    def has_waiter():
        with connection.cursor() as cursor:
            is_blocked = "pg_backend_pid() = ANY(pg_blocking_pids(pid))"
            cursor.execute(f"SELECT {is_blocked} FROM pg_locks WHERE NOT granted")
            return (True,) in cursor.fetchall()

    with transaction.atomic():
        save_changes(session, other=1)
        response = in_thread(client.post, "/")
        wait_until(has_waiter)
    assert response.result(30).status_code == 200
    assert dict(client.session.items()) == {"count": 1, "other": 1}


def test_login_under_lock_saves_session(client, serve, load_session, admin_user):
    serve(lock(lambda request: login(request, admin_user) or increment_count(request)))
    client.post("/")
    assert (client.session["count"], client.session["_auth_user_id"]) == (1, str(admin_user.pk))

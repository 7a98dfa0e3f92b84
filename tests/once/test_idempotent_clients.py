"""An Idempotency-Key is scoped to a client, including in records written by version 0.2.0."""

import json
from hashlib import blake2b
from types import SimpleNamespace

import pytest
from django.contrib.auth.models import AnonymousUser, Group, User
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, models
from django.http import HttpResponse
from django.test import Client
from django.test.utils import isolate_apps
from django.utils import timezone
from rest_framework.views import APIView

from distlock import idempotent
from distlock._once.runs import get_record_key
from distlock.models import RunRecord
from distlock.testing import held_elsewhere
from tests.support import views
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True)


def create_reference(model, field_class=models.ForeignKey):
    return field_class(model, models.DO_NOTHING, null=True, db_constraint=False, related_name="+")


with isolate_apps("tests.testapp"):

    class Token(models.Model):  # noqa: DJ008
        """With `application` set, mimics django-oauth-toolkit's `AccessToken`."""

        user = create_reference(User)
        only_user = create_reference(User, models.OneToOneField)
        application = create_reference(Group)

        class Meta:
            app_label = "testapp"


@pytest.fixture
def create_token():
    with connection.schema_editor() as editor:
        editor.create_model(Token)
    yield Token.objects.create
    with connection.schema_editor() as editor:
        editor.delete_model(Token)


@pytest.fixture
def user():
    return User.objects.create(pk=7, username="alice")


def create_item(request):
    return HttpResponse(f"{Item.objects.create().pk} {request.idempotency_key}")


@pytest.fixture
def send_post(serve):
    """Return a function that POSTs key "k" to a DRF view, authenticated as `(user, auth)`."""

    def send_post(user, auth, body="{}", headers=(), **options):
        class AuthenticatedView(APIView):
            def get_authenticators(self):
                return [SimpleNamespace(authenticate=lambda request: (user, auth))]

        serve(views.create_method_view(idempotent(**options), create_item, AuthenticatedView))
        headers = {"Idempotency-Key": "k", **dict(headers)}
        return Client().post("/", body, "application/json", headers=headers)

    return send_post


def assert_clients_are_separate(send_post, *clients):
    first = [send_post(*client).text for client in clients]
    assert Item.objects.count() == len({text.split()[1] for text in first}) == len(clients)
    assert [send_post(*client).text for client in clients] == first


def test_each_api_key_has_separate_scope(send_post, user):
    alpha, beta = (Group.objects.create(name=name) for name in "ab")
    anonymous = AnonymousUser()
    assert_clients_are_separate(
        send_post, (anonymous, alpha), (None, beta), (user, alpha), (user, beta), (user, None)
    )


def test_user_models_with_equal_pk_have_separate_scopes(send_post, user):
    assert_clients_are_separate(send_post, (user, None), (Group.objects.create(pk=user.pk), None))


def test_separator_in_string_pk_causes_no_key_collision(send_post):
    first = send_post(User(pk="a"), None, headers={"Idempotency-Key": "b:k"})
    assert send_post(User(pk="a:b"), None).text != first.text


def test_oauth_scope_combines_application_and_user(send_post, user, create_token):
    def post_with_new_token(request_user, **fields):
        token = create_token(**fields)
        return send_post(request_user, token, headers={"Authorization": f"Bearer {token.pk}"})

    clients = [
        (None, {"application_id": 1}),
        (None, {"application_id": 2}),
        (user, {"application_id": 1, "user": user}),
        (user, {"application_id": 2, "user": user}),
        (None, {"application_id": 1, "user_id": 8}),  # Ninja sets no request.user
    ]
    assert_clients_are_separate(lambda user, fields: post_with_new_token(user, **fields), *clients)


def test_user_only_credentials_share_user_scope(send_post, user, create_token):
    first = send_post(user, None).text
    jwt = SimpleNamespace(payload={"token_type": "access", "user_id": "7", "exp": 1, "jti": "a"})
    token = create_token(only_user=user)
    for client in [(user, jwt), (user, token), (None, token), (None, user)]:
        assert send_post(*client).text == first
    assert RunRecord.objects.count() == 1


def test_claims_identify_client_across_token_refresh(send_post, user):
    first = send_post(user, {"tenant": "a", "exp": 1})
    assert send_post(user, {"tenant": "a", "exp": 2}).text == first.text
    assert send_post(user, {"tenant": "b", "exp": 1}, body="[]").status_code == 200


@pytest.mark.parametrize("has_request_user", [False, True])
def test_possibly_rotated_token_is_rejected_as_ambiguous(
    send_post, user, create_token, caplog, has_request_user
):
    old, new = (create_token(user=user) for _ in range(2))
    request_user = user if has_request_user else None
    first = send_post(request_user, old, headers={"Authorization": "old"})
    retry = send_post(request_user, new, headers={"Authorization": "new"})
    assert (retry.json()["code"], Item.objects.count()) == ("idempotency_key_ambiguous", 1)
    assert "Pass scope" in caplog.text
    assert send_post(request_user, old).text == first.text
    assert send_post(request_user, new, body="[]").status_code == 200


@pytest.mark.parametrize(
    ("has_user", "auth"),
    [(False, "secret"), (True, "secret"), (False, True), (False, {"a": "secret"}), (False, None)],
)
def test_unknown_credential_type_requires_scope(send_post, user, has_user, auth):
    with pytest.raises(ImproperlyConfigured, match="Pass a scope") as exc_info:
        send_post(user if has_user else None, auth)
    assert ("secret" in str(exc_info.value), Item.objects.count()) == (False, 0)


@pytest.mark.parametrize(
    "scope",
    [
        "{request.auth[0]}:{request.auth[1]}",
        lambda request: request.auth[:2],
        lambda self, request: request.auth[:2],
    ],
)
def test_explicit_scope_overrides_default(send_post, user, scope):
    first = send_post(user, ("secret:a", "b", "old token"), scope=scope)
    assert send_post(None, ("secret:a", "b", "new token"), scope=scope).text == first.text
    assert send_post(user, ("secret", "a:b"), scope=scope).text != first.text
    assert send_post(user, ("secret", " "), scope=scope).status_code == 400
    assert "secret" not in str(list(RunRecord.objects.values())) + first.text


def test_invalid_scope_type_raises_type_error(send_post):
    with pytest.raises(TypeError, match="scope must return"):
        send_post(None, object(), scope=lambda request: request.auth)
    with pytest.raises(TypeError, match="scope must be"):
        idempotent(scope=7)(create_item)


def test_credential_header_separates_anonymous_clients(client, serve):
    serve(idempotent()(create_item))

    def post_with_key(api_key):
        return client.post("/", headers={"Idempotency-Key": "k", "X-API-Key": api_key})

    first = post_with_key("alpha")
    assert (post_with_key("beta").status_code, post_with_key("alpha").text) == (422, first.text)


def test_request_idempotency_key_is_stable_across_failed_attempts(client, serve):
    serve(
        idempotent(required=False)(
            lambda request: HttpResponse(str(request.idempotency_key), status=503)
        )
    )
    keys = [client.post("/", headers={"Idempotency-Key": key}).text for key in ("a", "a", "b", "")]
    assert (keys[0] == keys[1] != keys[2], len(keys[0]), keys[3]) == (True, 32, "None")


def compute_legacy_hash(*parts):
    return blake2b(
        b"".join(b"%d:%b" % (len(part), part) for part in parts), digest_size=16
    ).hexdigest()


LEGACY_FINGERPRINT = compute_legacy_hash(b"POST testserver/", b"{}")


def create_legacy_record(sender):
    name = f"idempotency-key:{sender}:k"
    result = b'HTTP [200, "OK", []]\nlegacy'
    fields = {"fingerprint": LEGACY_FINGERPRINT, "result": result, "ran_at": timezone.now()}
    RunRecord.objects.create(pk=get_record_key([name]), name=name, **fields)


def test_legacy_record_replays_only_for_first_client_of_user(send_post, user, create_token):
    create_legacy_record("user:7")
    token = create_token(user=user, application_id=1)
    assert send_post(user, None).text == send_post(user, token).text == "legacy"
    other = create_token(user=user, application_id=2)
    assert (
        send_post(user, other).status_code
        == send_post(user, Group.objects.create()).status_code
        == 422
    )
    assert not Item.objects.exists()


def test_legacy_record_replays_for_same_authorization_header(send_post):
    create_legacy_record(f"client:{compute_legacy_hash(b'Key a')}")
    assert (
        send_post(None, Group.objects.create(), headers={"Authorization": "Key a"}).text == "legacy"
    )


def test_legacy_anonymous_record_is_not_replayed_for_api_key(send_post):
    create_legacy_record("anonymous:")
    assert (send_post(None, Group.objects.create()).status_code, Item.objects.count()) == (422, 0)


def test_user_record_is_compatible_with_legacy_format(send_post, user):
    send_post(user, None)
    record = RunRecord.objects.get(pk=get_record_key(["idempotency-key:user:7:k"]))
    _status, _reason, headers = json.loads(bytes(record.result)[5:].partition(b"\n")[0])
    assert (record.fingerprint, headers[-1][0]) == (LEGACY_FINGERPRINT, "Idempotent-Replayed")


def test_legacy_lock_and_marker_record_prevent_duplicate_run(send_post, user):
    api_key, name = Group.objects.create(), "idempotency-key:user:7:k"
    with held_elsewhere(name):
        assert send_post(user, api_key).status_code == 409
    send_post(user, api_key)
    marker = RunRecord.objects.get(pk=get_record_key([name]))
    assert (marker.fingerprint, bytes(marker.result)) == ("marker", b"")

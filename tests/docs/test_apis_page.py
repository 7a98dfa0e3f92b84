import pytest
from django.db import connection

HEADERS = {"Idempotency-Key": "k"}

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def example(run_page, settings, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    example = run_page("apis")
    settings.ROOT_URLCONF = type("Urls", (), {"urlpatterns": example.urlpatterns})
    return example


def test_viewset_example_checks_etag_and_replays_create(example, client):
    url = f"/products/{example.pk}/"
    headers = {"If-Match": client.get(url)["ETag"]}
    assert client.post(f"{url}restock/", headers=headers).json() == {"stock": 13}
    assert client.post(f"{url}restock/", headers=headers).status_code == 412
    first, retry = (client.post("/products/", {"stock": 1}, headers=HEADERS) for _ in range(2))
    assert (first.status_code, first.json()) == (201, retry.json())


def test_ninja_example_sells_once(example, client):
    for _ in range(2):
        response = client.post(f"/ninja/products/{example.pk}/sell", headers=HEADERS)
        assert response.json() == {"stock": 2}


def test_examples_opt_out_of_atomic_requests(example, client, monkeypatch):
    assert client.post("/sales/").json() == {"atomic": False}
    monkeypatch.setattr(connection, "set_autocommit", lambda *args, **kwargs: pytest.fail("BEGIN"))
    assert client.post(f"/ninja/products/{example.pk}/sell").status_code == 400

import os
import re
import signal
import socket
import sqlite3
import sys
from contextlib import closing
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

import pytest

from scripts.lib.child import Child
from scripts.sale import audit
from shop import orders
from shop.models import Parcel, Product, Wallet
from tests.shop.helpers import create_paid_order, create_reserved_order


def create_demo_process(*arguments, database=""):
    command = [sys.executable, "-m", "scripts.sale", *arguments]
    return Child(command, env={"DATABASE_URL": database})


@pytest.mark.parametrize(
    "options", [[], pytest.param(["--sync-workers=6"], marks=pytest.mark.slow)]
)
def test_small_sale_passes_audit(options):
    with create_demo_process("--buyers=40", "--items=10", *options) as demo:
        assert demo.process.wait(80) == 0, demo.read_output()
        for pattern in ["Sold +10 ", "Left +0 ", "twice +0 ", "handled +20 ", "p50 .* p99 "]:
            assert re.search(pattern, demo.read_output())


@pytest.mark.slow
def test_serve_mode_runs_until_sigterm():
    with create_demo_process("--serve") as demo:
        demo.wait_for_output("Ctrl-C stops")
        assert len(set(re.findall(r"Sign in as \w+ +with (\S{12})", demo.read_output()))) == 3
        base_url = demo.wait_for_output(r"Shop +(\S+)")[1]
        for path, text in {"": b"Brass padlock", "static/admin/css/base.css": b"body"}.items():
            with build_opener(ProxyHandler({})).open(base_url + path) as response:
                assert text in response.read()
        os.kill(demo.pid, signal.SIGTERM)
        assert demo.process.wait(30) == 130
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(base_url).port))


def test_non_empty_database_is_rejected_and_unchanged(tmp_path):
    with closing(sqlite3.connect(tmp_path / "existing")) as database:
        database.execute("CREATE TABLE existing (x)")
        with create_demo_process(database=f"sqlite:///{tmp_path}/existing") as demo:
            assert demo.process.wait(60) == 1
            assert "not empty" in demo.read_output()
        assert database.execute("SELECT name FROM sqlite_master").fetchall() == [("existing",)]


def test_audit_detects_each_invariant_violation(alice, padlock):
    def get_failed_checks():
        return {
            f.label
            for f in audit.run_checks(padlock, buyer_count=9, item_count=1)
            if not f.is_satisfied
        }

    Product.objects.update(stock=1)
    order = create_paid_order(alice, padlock)
    assert get_failed_checks() == {"Orders fulfilled"}
    orders.fulfil_order(order.pk)
    assert get_failed_checks() == set()

    Product.objects.update(stock=2)
    create_reserved_order(alice, padlock)
    Parcel.objects.update(requests=2)
    Wallet.objects.update(balance=1)
    assert get_failed_checks() == {
        "Sold",
        "Left",
        "Orders fulfilled twice",
        "Wallets off their ledger",
    }

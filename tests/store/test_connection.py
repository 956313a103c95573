"""Opening the embedded engine, and reaching it through a `serve`."""

import tempfile

import msgspec
import pytest

from playhead.schemas.settings import Config
from playhead.store.connection import open_clickhouse
from playhead.store.database import StoreError
from playhead.store.owner import SECRET_HEADER, Address, RemoteDatabase, publish_address
from support.http import dead_port


def test_temporary_files_go_in_the_store_only_while_it_is_open(home):
    before = tempfile.gettempdir()
    database = open_clickhouse(home, Config())
    while_open = tempfile.gettempdir()
    database.close()
    assert while_open == str(home.store / "scratch")
    assert tempfile.gettempdir() == before


def test_a_query_to_serve_bypasses_the_http_proxy(home, upstream, monkeypatch):
    serve = upstream(lambda request: (200, {}, msgspec.msgpack.encode([[1]])))
    proxy = upstream(lambda request: (200, {}, b""))
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    with publish_address(home, "127.0.0.1", serve.server_port) as address:
        assert RemoteDatabase.find(home).query("SELECT 1") == [[1]]
    assert {request.headers[SECRET_HEADER] for request in serve.seen} == {address.secret}
    assert proxy.seen == []


def test_a_redirect_is_not_followed_with_the_secret(home, upstream):
    elsewhere = upstream(lambda request: (200, {}, b""))
    other_server = upstream(lambda request: (307, {"location": elsewhere.url}, b""))
    with publish_address(home, "127.0.0.1", other_server.server_port):
        assert RemoteDatabase.find(home) is None
    assert elsewhere.seen == []


def test_a_serve_that_has_stopped_is_not_found_and_fails_queries(home):
    with dead_port() as port, publish_address(home, "127.0.0.1", port):
        assert RemoteDatabase.find(home) is None
        remote = RemoteDatabase(Address("127.0.0.1", port, "secret"))
        assert not remote.is_storing()
        with pytest.raises(StoreError, match="Run the command again"):
            remote.query("SELECT 1")

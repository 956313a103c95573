"""Every hosted provider speaks TLS, and many users reach it through their company's proxy."""

import contextlib
import select
import socket
import socketserver
import ssl
import threading

import certifi
import pytest
import trustme

from support.http import PATIENCE, dead_port
from support.provider import ANSWER, model, question

CHAT = "/up/chat/completions"
AUTHORITY = trustme.CA()


@pytest.fixture
def provider(upstream):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    AUTHORITY.issue_cert("127.0.0.1", "provider.test").configure_cert(tls)
    return upstream(model, tls)


@pytest.fixture
def authority_file(tmp_path, monkeypatch):
    for variable in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(variable, raising=False)
    AUTHORITY.cert_pem.write_to_path(tmp_path / "ca.pem")
    return str(tmp_path / "ca.pem")


@contextlib.contextmanager
def tunnel_to(server):
    """A forward proxy that joins every CONNECT to one server. Yields its port, and the heads that it was sent."""
    heads = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            heads.append(b"".join(iter(self.rfile.readline, b"\r\n")).decode())
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            with socket.create_connection(server.server_address) as far, contextlib.suppress(ConnectionError):
                other = {far: self.connection, self.connection: far}
                while (ready := select.select(other, [], [], PATIENCE)[0]) and (data := ready[0].recv(2**16)):
                    other[ready[0]].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as tunnel:
        tunnel.daemon_threads = True
        threading.Thread(target=tunnel.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield tunnel.server_address[1], heads
        finally:
            tunnel.shutdown()


@pytest.mark.parametrize("known_to", ["SSL_CERT_FILE", "certifi"])
def test_a_stream_passes_over_tls(provider, proxy, authority_file, monkeypatch, known_to):
    if known_to == "certifi":
        monkeypatch.setattr(certifi, "where", lambda: authority_file)
    else:
        monkeypatch.setenv(known_to, authority_file)
    relay = proxy(provider.url)
    assert relay.post(CHAT, question(stream=True)).body.endswith(b"data: [DONE]\n\n")
    _, step = relay.only_call()
    assert (step.text, step.error) == (ANSWER, None)


def test_an_unknown_authority_gets_no_request(provider, proxy, authority_file):
    reply = proxy(provider.url).post(CHAT, question())
    assert (reply.status, provider.seen) == (502, [])
    assert "SSL_CERT_FILE" in reply.json["error"]["message"]


def test_https_proxy_carries_the_call_and_its_password_is_not_recorded(provider, proxy, authority_file, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", authority_file)
    with tunnel_to(provider) as (port, heads):
        monkeypatch.setenv("HTTPS_PROXY", f"http://staff:hunter2@127.0.0.1:{port}")
        relay = proxy("https://provider.test/v1")
        assert relay.post(CHAT, question()).status == 200
    [head], [seen] = heads, provider.seen
    assert head.startswith("CONNECT provider.test:443 ")
    assert "Basic c3RhZmY6aHVudGVyMg==" in head
    assert (seen.headers["host"], seen.headers["proxy-authorization"]) == ("provider.test", None)
    assert "hunter2" not in repr(relay.only_call())


def test_a_socks_proxy_is_named_as_the_cause(proxy, monkeypatch):
    with dead_port() as port:
        monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{port}")
        reply = proxy("https://provider.test/v1").post(CHAT, question())
    assert (reply.status, "SOCKS" in reply.json["error"]["message"]) == (502, True)


def test_a_proxy_variable_that_is_set_later_is_not_followed(upstream, proxy, monkeypatch):
    first, later = upstream(lambda request: (200, {}, b"first")), upstream(lambda request: (200, {}, b"later"))
    monkeypatch.setenv("http_proxy", first.url)
    relay = proxy("http://provider.invalid")
    monkeypatch.setenv("http_proxy", later.url)
    assert relay.post("/up/anything", b"{}").body == b"first"

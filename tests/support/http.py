"""A plain HTTP client and server, which add and change nothing."""

import contextlib
import http.client
import json
import socket
import threading
import time
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

JSON = {"content-type": "application/json"}
SSE = {"content-type": "text/event-stream"}
PATIENCE = 60


def wait_for(probe, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := probe()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def dead_port():
    """Bound but not listening: connections are refused, and nothing else can take the port."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@dataclass
class Seen:
    """A request as a server got it, or a reply as a client did."""

    headers: Message
    body: bytes
    method: str = ""
    path: str = ""
    status: int = 0

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def text(self):
        return self.body.decode()

    @property
    def step(self):
        return self.headers["x-playhead-step"]


def as_bytes(body):
    return json.dumps(body).encode() if isinstance(body, dict | list) else body


def begin(port, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    connection.request(method, path, as_bytes(body), headers or {})
    return connection


def fetch(port, method, path, body=None, headers=None):
    with contextlib.closing(begin(port, method, path, body, headers)) as connection:
        response = connection.getresponse()
        return Seen(response.headers, response.read(), status=response.status)


class Upstream(ThreadingHTTPServer):
    """`answer` returns status, headers and body. A generator is sent in chunks, and cuts the line if it raises."""

    request_queue_size = 128

    def __init__(self, answer, tls=None, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.answer = answer
        self.seen = []
        self.url = f"{'https' if tls else 'http'}://{host}:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def respond(self):
        request = Seen(self.headers, self._body(), self.command, self.path)
        self.server.seen.append(request)
        status, headers, body = self.server.answer(request)
        body = as_bytes(body)
        self.send_response(status)
        framing = ("content-length", len(body)) if isinstance(body, bytes) else ("transfer-encoding", "chunked")
        for name, value in [*(headers.items() if isinstance(headers, dict) else headers), framing]:
            self.send_header(name, value)
        self.end_headers()
        if isinstance(body, bytes):
            self.wfile.write(body * (self.command != "HEAD"))
            return
        with contextlib.closing(body):
            for chunk in body:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def _body(self):
        if not self.headers["transfer-encoding"]:
            return self.rfile.read(int(self.headers["content-length"] or 0))
        body = b""
        while True:
            size = int(self.rfile.readline(), 16)
            body += self.rfile.read(size + 2)[:size]
            if not size:
                return body

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = respond

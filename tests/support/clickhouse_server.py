"""Just enough of ClickHouse's HTTP interface, over the embedded engine, to exercise the client's HTTP path."""

import base64
import contextlib
import os
import re
import secrets
import sys
import threading
import urllib.request
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from support.http import PATIENCE, Upstream

# The options of the HTTP interface itself. All other options are settings.
_HTTP_OPTION = re.compile(
    r"param_|query$|query_id|database|wait_end|client_protocol|send_progress|http_headers|enable_http"
)
_MAX_CONCURRENT_QUERIES = 8


class ClickHouseServer(Upstream):
    """A stand-in for a server. It responds with 503 while `up` is false, and hangs while `answers` is clear."""

    def __init__(self, folder, tls=None, login=None):
        import chdb

        folder.mkdir()
        self.up = True
        self.answers = threading.Event()
        self.answers.set()
        self._folder = folder
        self._login = login
        self._connect = lambda: contextlib.closing(chdb.connect(str(folder / "engine")))
        self._engine = chdb.connect(str(folder / "engine"))
        self._query_slots = threading.Semaphore(_MAX_CONCURRENT_QUERIES)
        super().__init__(self._answer, tls)

    def __exit__(self, *error):
        self.up = False
        self.answers.set()
        super().__exit__(*error)
        for _ in range(_MAX_CONCURRENT_QUERIES):
            self._query_slots.acquire()
        self._engine.close()

    def _answer(self, request):
        self.seen.clear()
        self.answers.wait(3 * PATIENCE)
        login = base64.b64decode((request.headers["authorization"] or "")[6:]).decode()
        if self._login not in (None, login):
            return 403, {}, b"Code: 516. DB::Exception: Authentication failed. (AUTHENTICATION_FAILED)"
        with self._query_slots:
            if not self.up:
                return 503, {}, b"down"
            try:
                return 200, {}, self._run(request)
            except RuntimeError as error:
                return 500, {}, str(error).encode()

    def _run(self, request):
        options, body = _parse_request(request)
        parameters = {
            name.removeprefix("param_"): value for name, value in options.items() if name.startswith("param_")
        }
        settings = [f"{name} = {_quote(value)}" for name, value in options.items() if not _HTTP_OPTION.match(name)]
        sql = (options.get("query", "") + "\n").encode() + body

        # The engine cannot read binary rows that follow a statement, so they go through a file.
        rows_file = self._folder / secrets.token_hex(8)
        if insert := re.match(rb"\s*(INSERT .*?) FORMAT Native\n", sql, re.DOTALL):
            rows_file.write_bytes(sql[insert.end() :])
            sql = insert[1] + f" FROM INFILE '{rows_file}' FORMAT Native".encode()
        format_clause = re.search(rb"FORMAT (\w+)\s*$", sql)
        output_format = format_clause[1].decode() if format_clause else "TSV"
        try:
            with self._connect() as session:
                session.query(f"USE `{options.get('database', 'default')}`")
                if settings:
                    session.query(f"SET {', '.join(settings)}")
                return session.query(sql.decode(), output_format, params=parameters).bytes() or b""
        finally:
            rows_file.unlink(missing_ok=True)


def _quote(text):
    return "'" + re.sub(r"['\\]", r"\\\g<0>", text) + "'"


def _parse_request(request):
    """Return a request's options and its body. The client sends long parameters as a form."""
    options = dict(parse_qsl(urlsplit(request.path).query, keep_blank_values=True))
    boundary = request.headers.get_boundary()
    if not boundary:
        return options, request.body
    fields = re.findall(rb'name="(\w+)".*?\r\n\r\n(.*?)\r\n--' + boundary.encode(), request.body, re.DOTALL)
    return options | {name.decode(): value.decode() for name, value in fields}, b""


@contextlib.contextmanager
def store_url(folder):
    """Yield the URL of a new database, on the server that PLAYHEAD_TEST_STORE_URL names or else on a stand-in."""
    name = f"playhead_test_{secrets.token_hex(4)}"
    real_url = os.environ.get("PLAYHEAD_TEST_STORE_URL")
    if not real_url:
        with ClickHouseServer(folder / "server") as server:
            yield f"{server.url}/{name}"
        return
    parts = urlsplit(real_url)
    try:
        yield f"{parts.scheme}://{parts.netloc}/{name}"
    finally:
        login = {
            "x-clickhouse-user": unquote(parts.username or "default"),
            "x-clickhouse-key": unquote(parts.password or ""),
        }
        url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        urllib.request.urlopen(urllib.request.Request(url, f"DROP DATABASE IF EXISTS {name}".encode(), login)).close()


if __name__ == "__main__":  # so that it can run on another release of the engine
    with ClickHouseServer(Path(sys.argv[1])) as running:
        print(running.url, flush=True)
        threading.Event().wait()

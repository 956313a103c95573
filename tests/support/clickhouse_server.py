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

_OF_HTTP = re.compile(
    r"param_|query$|query_id|database|wait_end|client_protocol|send_progress|http_headers|enable_http"
)
_AT_ONCE = 8


class ClickHouseServer(Upstream):
    """With `up` false it answers 503, and while `answers` is clear it says nothing."""

    def __init__(self, folder, tls=None, login=None):
        import chdb

        folder.mkdir()
        self.up, self.answers = True, threading.Event()
        self.answers.set()
        self._folder, self._login = folder, login
        self._connect = lambda: contextlib.closing(chdb.connect(str(folder / "engine")))
        self._engine = chdb.connect(str(folder / "engine"))
        self._at_work = threading.Semaphore(_AT_ONCE)
        super().__init__(self._answer, tls)

    def __exit__(self, *error):
        self.up = False
        self.answers.set()
        super().__exit__(*error)
        for _ in range(_AT_ONCE):
            self._at_work.acquire()
        self._engine.close()

    def _answer(self, request):
        self.seen.clear()
        self.answers.wait(3 * PATIENCE)
        given = base64.b64decode((request.headers["authorization"] or "")[6:]).decode()
        if self._login not in (None, given):
            return 403, {}, b"Code: 516. DB::Exception: Authentication failed. (AUTHENTICATION_FAILED)"
        with self._at_work:
            try:
                return (200, {}, self._run(request)) if self.up else (503, {}, b"down")
            except RuntimeError as error:
                return 500, {}, str(error).encode()

    def _run(self, request):
        options = dict(parse_qsl(urlsplit(request.path).query, keep_blank_values=True))
        body = request.body
        if boundary := request.headers.get_boundary():  # the client sends long parameters as a form
            fields = re.findall(rb'name="(\w+)".*?\r\n\r\n(.*?)\r\n--' + boundary.encode(), body, re.DOTALL)
            options, body = options | {name.decode(): value.decode() for name, value in fields}, b""
        parameters = {name[6:]: value for name, value in options.items() if name.startswith("param_")}
        sql, rows = (options.get("query", "") + "\n").encode() + body, self._folder / secrets.token_hex(8)
        if insert := re.match(rb"\s*(INSERT .*?) FORMAT Native\n", sql, re.DOTALL):
            rows.write_bytes(sql[insert.end() :])
            sql = insert[1] + f" FROM INFILE '{rows}' FORMAT Native".encode()
        named = re.search(rb"FORMAT (\w+)\s*$", sql)
        try:
            with self._connect() as session:
                session.query(f"USE `{options.get('database', 'default')}`")
                if settings := [f"{name} = '{value}'" for name, value in options.items() if not _OF_HTTP.match(name)]:
                    session.query(f"SET {', '.join(settings)}")
                return (
                    session.query(sql.decode(), named[1].decode() if named else "TSV", params=parameters).bytes() or b""
                )
        finally:
            rows.unlink(missing_ok=True)


@contextlib.contextmanager
def store_url(folder):
    """Of a database that does not exist yet: on the server that PLAYHEAD_TEST_STORE_URL names, or on a stand-in."""
    name = f"playhead_test_{secrets.token_hex(4)}"
    if not (real := os.environ.get("PLAYHEAD_TEST_STORE_URL")):
        with ClickHouseServer(folder / "server") as server:
            yield f"{server.url}/{name}"
        return
    parts = urlsplit(real)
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

"""Just enough of ClickHouse's HTTP interface, over the embedded engine, to exercise the client's HTTP path."""

import re
import threading
from urllib.parse import parse_qsl, urlsplit

from support.http import Upstream


class ClickHouseServer(Upstream):
    def __init__(self, folder):
        import chdb

        folder.mkdir()
        self.up = True
        self._folder = folder
        self._engine = chdb.connect(str(folder / "engine"))
        self._one_at_a_time = threading.Lock()
        super().__init__(self._answer)

    def __exit__(self, *error):
        super().__exit__(*error)
        self._engine.close()

    def _answer(self, request):
        if not self.up:
            return 503, {}, b"down"
        options = dict(parse_qsl(urlsplit(request.path).query, keep_blank_values=True))
        parameters = {name[6:]: value for name, value in options.items() if name.startswith("param_")}
        sql = (options.get("query", "") + "\n").encode() + request.body
        with self._one_at_a_time:
            if insert := re.match(rb"\s*(INSERT .*?) FORMAT Native\n", sql, re.DOTALL):
                (self._folder / "rows").write_bytes(sql[insert.end() :])
                sql = insert[1] + f" FROM INFILE '{self._folder / 'rows'}' FORMAT Native".encode()
            named = re.search(rb"FORMAT (\w+)\s*$", sql)
            try:
                result = self._engine.query(sql.decode(), named[1].decode() if named else "TSV", params=parameters)
            except RuntimeError as error:
                return 500, {}, str(error).encode()
        return 200, {}, result.bytes() or b""

import tempfile

from playhead.config.home import Home
from playhead.schemas.settings import Config
from playhead.store.connection import open_clickhouse


def test_temporary_files_are_in_the_store_only_while_it_is_open(tmp_path):
    home, before = Home(tmp_path), tempfile.gettempdir()
    database = open_clickhouse(home, Config())
    while_open = tempfile.gettempdir()
    database.close()
    assert (while_open, tempfile.gettempdir()) == (str(home.store / "scratch"), before)

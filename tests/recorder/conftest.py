import contextlib

import pytest

from playhead.config.home import Home
from playhead.journal.folder import JournalFolder
from playhead.recorder.recorder import Recorder
from playhead.schemas.settings import Config
from playhead.store.connection import open_clickhouse
from support.journals import TABLES, pending


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("a home, with #odd %41 字"))
    with contextlib.closing(open_clickhouse(home, Config())) as database:
        yield database


@pytest.fixture
def database(engine):
    for table in [*TABLES, "news"]:
        engine.execute(f"TRUNCATE TABLE {table}")
    return engine


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path)


@pytest.fixture
def drain(home, database):
    """Each call is a recorder that has just started."""

    def drain():
        taking = Recorder(home, database, Config())
        while taking.take_batch():
            pass
        assert pending(JournalFolder(home.journal)) == 0

    return drain

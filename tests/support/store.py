"""Fixtures and helpers for tests that run real embedded ClickHouse in the test's own process."""

import contextlib

import pytest
from msgspec.structs import replace

from playhead.config.home import Home
from playhead.journal.folder import JournalFolder
from playhead.recorder.recorder import Recorder
from playhead.schemas.settings import Config
from playhead.store.connection import open_clickhouse
from playhead.store.filters import RunFilter
from playhead.store.runs import list_runs
from support.journals import TABLES, pending
from support.stories import Story


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """One engine for all of a module's tests, because it takes over a second to open."""
    home = Home(tmp_path_factory.mktemp("a home, with #odd %41 字"))
    with contextlib.closing(open_clickhouse(home, Config())) as database:
        yield database


@pytest.fixture
def database(engine):
    """The module's engine, with empty tables."""
    for table in [*TABLES, "news"]:
        engine.execute(f"TRUNCATE TABLE {table}")
    return engine


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path)


@pytest.fixture
def drain(home, database):
    """A function that stores the whole journal. Each call uses a recorder that has just started."""

    def drain():
        recorder = Recorder(home, database, Config())
        while recorder.take_batch():
            pass
        assert pending(JournalFolder(home.journal)) == 0

    return drain


def listed_runs(database, **wanted):
    return list_runs(database, RunFilter(**wanted)).runs


def listed_ids(database, **wanted):
    return [run.id for run in listed_runs(database, **wanted)]


def tag_calls(story, **tags):
    """Give every call of a story these tags."""
    story.exchanges = [replace(call, labels=replace(call.labels, tags=tags)) for call in story.exchanges]


def eventful_story(label=None):
    """A run with a sub-agent, a long result, a retry, a repeated tool error and dropped history."""
    story = Story(label)
    talk = story.talk("Book a room with no stairs", "You book.", ["delegate", "book"])
    talk.asks(("delegate", {"q": "Find the best season"}))
    story.talk("Find the best season", "You research.").says("Spring")
    talk.gets("Spring " * 500)
    talk.fails()
    for _ in range(3):
        talk.uses("book", "Error: full", city="Rome")
    del talk.messages[0]
    talk.says()
    return story

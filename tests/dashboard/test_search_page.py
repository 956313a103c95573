"""The page of runs when a search runs out of time, or finds no run with the whole phrase."""

import html
import re
from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from playhead.dashboard.routes import run_list
from playhead.dashboard.services import LatestStatus, Services
from playhead.journal.folder import JournalFolder
from playhead.proxy.access import Access
from playhead.schemas.callers import OWNER
from playhead.schemas.exchange import Labels
from playhead.schemas.settings import Config
from support.builders import exchange
from support.journals import write
from support.provider import completion, question
from support.store import database, drain, engine, home  # noqa: F401


@pytest.fixture
def client(home, database, drain, monkeypatch):  # noqa: F811
    """A client for a page that gives up searching at once, over 202 runs that have mostly the same words."""
    tasks = ["book the hotel in Oslo, with a book", *["the hotel has no book"] * 200, "book the hotel again"]
    write(home, *(exchange(question(task), completion("Yes"), labels=Labels(f"r{n}")) for n, task in enumerate(tasks)))
    drain()

    monkeypatch.setattr(run_list, "_SEARCH_SECONDS", 0)
    folder = JournalFolder(home.journal)
    recorder = SimpleNamespace(
        current_database=lambda: database, lag=lambda: 0, problem=None, folder=folder, config=Config()
    )
    app = FastAPI()
    app.state.services = Services(
        recorder, None, LatestStatus(False), Access(), environment={}, is_demo=False, known_caller=OWNER
    )
    app.include_router(run_list.routes.router)
    with TestClient(app) as client:
        yield client


def runs_on(page):
    return re.findall(r'id="run-(\w+)"', page)


def follow_link(client, page, text):
    """Return the page that a link leads to, or None if there is no such link."""
    link = re.search(f'href="([^"]*)">{text}', page)
    return client.get(html.unescape(link[1])).text if link else None


def test_a_search_that_ran_out_of_time_links_to_a_full_search(client):
    partial = client.get("/?q=book+the+hotel").text
    assert runs_on(partial) == ["r201"]
    assert "data-polls" in partial

    full = follow_link(client, partial, "Search all runs")
    assert runs_on(full) == ["r201", "r0"]
    assert "data-polls" not in full
    assert "Search all runs" not in full


def test_later_pages_keep_searching_for_the_separate_words(client):
    """Only the oldest run has the phrase, and the first page gives up before it."""
    page = client.get("/?q=a+book").text
    listed = []
    while page:
        listed += runs_on(page)
        page = follow_link(client, page, "Older runs")
    assert listed == [f"r{n}" for n in reversed(range(202))]
    assert runs_on(client.get("/?q=hotel+book&words=oslo").text) == ["r0"]

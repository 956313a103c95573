"""Search finds what a plain look through every message would."""

import html
import json
import random
import re
from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from playhead.dashboard.routes import runs as listing
from playhead.dashboard.routing import RouteRegistry
from playhead.dashboard.services import LatestStatus, Services
from playhead.dashboard.templating import Templates
from playhead.journal.entries import ReindexEntry
from playhead.journal.folder import JournalFolder
from playhead.recorder.on_demand import hand_over
from playhead.schemas.exchange import Labels
from playhead.store import migrate, search
from playhead.store import search as findable
from playhead.store.runs import RunFilter, list_runs, list_runs_within
from playhead.store.search import folded, placed
from playhead.store.write import Batch
from support.builders import exchange
from support.journals import write
from support.provider import call, completion, question
from support.stories import Story

WORDS = ["Rome", "ROOMS", "no", "a", "ZX-48213", "x_y", "\n", '"', "\\", "%", "晴天", "Straße", "É", "é", "😀", "<b>"]
PADDING = " lorem ipsum" * 10


def found(database, **wanted):
    page, ids = list_runs(database, RunFilter(**wanted)), []
    while ids.extend(run.id for run in page.runs) or page.next:
        page = list_runs(database, RunFilter(**wanted, cursor=page.next))
    return ids


@pytest.mark.parametrize("newest", [3, 100])
def test_any_part_of_a_message_or_a_reply_is_found_in_any_case(home, database, drain, monkeypatch, newest):
    monkeypatch.setattr(search, "_STRETCHES", (newest, 3 * newest))
    monkeypatch.setattr(search, "_FEWEST_AT_ONCE", newest - 1)
    chance, said = random.Random(4), {}

    def text():
        return "".join(chance.choice(WORDS) + chance.choice(["", " "]) for _ in range(4))

    for run in (f"run{n:02}" for n in range(24)):
        said[run] = [text() + PADDING * chance.randrange(2), text() + PADDING, text()]
        asked = question(messages=[{"role": "user", "content": one} for one in said[run][:2]])
        body = json.dumps(asked, ensure_ascii=chance.random() < 0.5).encode()
        write(home, exchange(body, completion(said[run][2]), labels=Labels(run)))
    drain()
    for _ in range(20):
        whole, start = chance.choice(chance.choice(list(said.values()))), chance.randrange(4)
        wanted = whole[start : start + chance.randrange(1, 14)].upper() or "zanzibar"
        having = [run for run, texts in said.items() if any(wanted.casefold() in one.casefold() for one in texts)]
        assert found(database, q=wanted, limit=10) == having[::-1], wanted
    both = [run for run, texts in said.items() if "Rome" in str(texts) and "晴天" in str(texts)]
    assert found(database, words="rome 晴天") == both[::-1] != []
    assert found(database, q="content") == found(database, q="u6674") == []


@pytest.mark.parametrize(
    ("text", "is_in_place"), [("Plain\n", True), ("晴 é", True), ("É", False), ("ß", False), ("\ud83d", False)]
)
def test_a_long_text_is_stored_again_only_if_clickhouse_could_not_fold_it(text, is_in_place):
    text += PADDING
    beside, spans, whole = placed(json.dumps({"content": text}).encode(), ["Tool", text])
    assert whole == b"tool\n" + folded(text)
    assert (beside, spans) == ((b"tool", [(13, len(json.dumps(text)))]) if is_in_place else (whole, []))


def test_runs_stored_before_there_were_terms_are_found(home, database, drain):
    write(
        home, *(exchange(question(f"Travel to {city}"), completion(f"{city}!!"), labels=Labels(city)) for city in "AB")
    )
    write(home, exchange(question("Stay"), completion("Fine")))
    drain()
    database.execute("DROP TABLE terms")
    database.execute("DELETE FROM migrations WHERE number = 6")
    migrate.migrate(database)
    assert found(database, q="travel to") == ["B", "A"]
    assert found(database, q="zanzibar") == []


@pytest.fixture
def common_words(home, drain):
    tasks = ["book the hotel in Oslo, with a book", *["the hotel has no book"] * 200, "book the hotel again"]
    write(home, *(exchange(question(task), completion("Yes"), labels=Labels(f"r{n}")) for n, task in enumerate(tasks)))
    drain()


def test_a_search_for_a_rare_phrase_of_common_words_says_where_it_gave_up(database, common_words):
    page, back_to = list_runs_within(database, RunFilter(q="book the hotel"), 0)
    assert [run.id for run in page.runs] == ["r201"]
    assert back_to == list_runs(database, RunFilter(limit=160)).runs[159].started_at
    assert found(database, q="book the hotel") == ["r201", "r0"]
    page, back_to = list_runs_within(database, RunFilter(q="hotel in oslo"), 0)
    assert ([run.id for run in page.runs], back_to) == (["r0"], None)


@pytest.fixture
def client(home, database, monkeypatch):
    """Of the runs page, with no patience."""
    monkeypatch.setattr(listing, "_PATIENCE", 0)
    folder = JournalFolder(home.journal)
    recorder = SimpleNamespace(current=lambda: database, lag=lambda: 0, problem=None, folder=folder)
    services = Services(recorder, None, LatestStatus(False), SimpleNamespace(token=""), {}, False)
    listing.add_listing(site := RouteRegistry(Templates(services)), services)
    (app := FastAPI()).include_router(site.router)
    with TestClient(app) as client:
        yield client


def runs_on(page):
    return re.findall(r'id="run-(\w+)"', page)


def follow(client, page, link):
    return (found := re.search(f'href="([^"]*)">{link}', page)) and client.get(html.unescape(found[1])).text


def test_the_page_of_a_search_that_gave_up_links_to_the_whole_one(client, common_words):
    whole = follow(client, first := client.get("/?q=book+the+hotel").text, "Search all runs")
    assert [runs_on(first), runs_on(whole)] == [["r201"], ["r201", "r0"]]
    assert ["data-polls" in page for page in (first, whole)] == [True, False]
    assert "Search all runs" not in whole


def test_a_page_that_fell_back_on_words_keeps_to_them(client, common_words):
    """Only the oldest run has the phrase, and the first page gives up before it."""
    page, listed = client.get("/?q=a+book").text, []
    while page:
        listed += runs_on(page)
        page = follow(client, page, "Older runs")
    assert listed == [f"r{n}" for n in reversed(range(202))]
    assert runs_on(client.get("/?q=hotel+book&words=oslo").text) == ["r0"]


def test_a_short_word_that_no_run_has_reads_no_run(database, common_words):
    page, back_to = list_runs_within(database, RunFilter(q="zq"), 0)
    assert (page.runs, back_to) == ([], None)


def test_text_is_found_as_people_type_it(home, database, drain):
    asked = call("save", {"files": [{"path": "C:\\Users\\bob", "text": 'first\nsay "hi there"'}]})
    history = [{"role": "assistant", "tool_calls": [asked]}]
    write(
        home,
        exchange(question("Go"), completion(None, [asked]), labels=Labels("reply")),
        exchange(question(messages=history), completion("Yes"), labels=Labels("history")),
        exchange(question("Cafe\u0301 in İzmir" + PADDING), completion("Crème"), labels=Labels("marks")),
    )
    drain()
    for text in ("C:\\Users\\bob", "C:\\\\Users", 'say "hi there"'):
        assert found(database, q=text) == ["history", "reply"]
    for text in ("café in izmir", "İZMİR", "cre\u0300me"):
        assert found(database, q=text) == ["marks"]


def story_with_all_kinds_of_text():
    story = Story("Night-Job-77")
    result = json.dumps({"city": "Zürich", "note": 'the "Grand" 西湖', "inner": json.dumps({"name": "Noël"})})
    talk = story.talk(tools=["look"])
    talk.uses("look", result)
    talk.says()
    story.hooked("dump", {}, "rows " * 1000 + "zebrafinch")
    story.score(False, note="the wrong canton")
    story.exits(1, "RuntimeError: ledger locked")
    return story


SHOWN = ["zürich", "西湖", 'the "Grand"', "Noël", " Zürich ", "zebrafinch", "job-77", "wrong canton", "ledger locked"]


@pytest.mark.parametrize("was_stored_without_them", [False, True])
def test_all_that_a_page_shows_is_found(home, database, drain, monkeypatch, was_stored_without_them):
    story = story_with_all_kinds_of_text()
    write(home, *story.exchanges, exchange(question("Another"), completion("Hi")), events=story.events)
    if was_stored_without_them:
        with monkeypatch.context() as patch:
            patch.setattr(findable, "decoded_texts_of", lambda item: [])
            patch.setattr(Batch, "add_words", lambda *given: None)
            drain()
        assert found(database, q="zürich") == found(database, q="ledger locked") == []
        hand_over(home, ReindexEntry([story.label], {}, None))
    drain()
    assert {text: found(database, q=text) for text in SHOWN} == {text: [story.label] for text in SHOWN}
    [other] = found(database, q="another")
    assert (found(database, q=other[:6]), found(database, q=other[3:])) == ([other], [])

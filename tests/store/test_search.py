"""Listing, filtering and searching runs. A search finds what a plain look through every message would."""

import json
import random
from datetime import timedelta

import pytest

from playhead.journal.entries import ReindexEntry
from playhead.recorder.interventions import append_to_journal
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Labels
from playhead.store import search
from playhead.store.filters import RunFilter
from playhead.store.migrate import migrate
from playhead.store.runs import list_runs, list_runs_within, resolve_run
from playhead.store.search import fold, index_piece
from playhead.store.write import Batch
from support.builders import START, exchange
from support.journals import write
from support.provider import call, completion, question
from support.store import listed_ids, listed_runs
from support.stories import Story

WORDS = ["Rome", "ROOMS", "no", "a", "ZX-48213", "x_y", "\n", '"', "\\", "%", "晴天", "Straße", "É", "é", "😀", "<b>"]
PADDING = " lorem ipsum" * 10  # makes a text long enough to be searched in place
ODD_TEXT = "o'clock \\n %_ {q:String}\tx"
ODD_RUN = "it's \\"


def find_all(database, **wanted):
    """Return the ids on all pages."""
    page = list_runs(database, RunFilter(**wanted))
    ids = [run.id for run in page.runs]
    while page.next:
        page = list_runs(database, RunFilter(**wanted, cursor=page.next))
        ids += [run.id for run in page.runs]
    return ids


def test_runs_are_filtered_searched_paged_and_named_despite_odd_characters(home, database, drain):
    tools = [{"type": "function", "function": {"name": "f", "description": "Reads PDFs"}}]
    tagged = Labels("a", tags={"tier": ODD_TEXT})
    write(
        home,
        exchange(question("First\nStraße 整理会议"), completion("Zeppelin"), labels=tagged),
        exchange(question(ODD_TEXT, tools=tools), {}, status=500, labels=Labels("ab")),
        exchange(question(), completion(calls=[call()]), labels=Labels(ODD_RUN)),
    )
    drain()

    run_by_text = {"STRASSE": "a", "会议": "a", "zeppelin": "a", ODD_TEXT: "ab", "pdf": "ab", "rome": ODD_RUN}
    for text, run in run_by_text.items():
        assert listed_ids(database, q=text) == [run]
    assert listed_ids(database, q="role") == []  # a key in the JSON
    assert listed_ids(database, q="nstr") == []  # spans the escape in "\nStraße"

    assert listed_ids(database, since="2100-01-01") == []
    assert listed_ids(database, tags=[f"tier={ODD_TEXT}"]) == listed_ids(database, tags=["tier"]) == ["a"]
    assert listed_ids(database, status="failed", since="2026-01-01T00:00:00 01:00") == ["ab"]

    page = list_runs(database, RunFilter(limit=2))
    assert [run.id for run in page.runs] == [ODD_RUN, "ab"]
    assert listed_ids(database, cursor=page.next) == ["a"]
    assert [resolve_run(database, name) for name in ("a", "it", "last")] == ["a", ODD_RUN, ODD_RUN]


def test_a_run_that_went_quiet_is_listed_as_incomplete(home, database, drain):
    write(home, exchange(question(), completion(calls=[call()]), started_at=START - timedelta(days=400)))
    drain()
    assert [run.status for run in listed_runs(database, status="incomplete")] == ["incomplete"]
    assert listed_ids(database, status="running") == []


@pytest.mark.parametrize(
    ("wanted", "advice"),
    [
        ({"status": "ok"}, "Use one of"),
        ({"since": "soon"}, "Write it as"),
        ({"limit": 0}, "pass `next`"),
        ({"cursor": "x"}, "Pass the `next`"),
        ({"q": "x" * 3000}, "Use fewer"),
    ],
)
def test_an_invalid_filter_is_refused_with_advice(database, wanted, advice):
    with pytest.raises(PlayheadError, match=advice):
        listed_ids(database, **wanted)


@pytest.mark.parametrize("first_stage", [3, 100])
def test_any_part_of_a_request_or_response_is_found_in_any_case(home, database, drain, monkeypatch, first_stage):
    monkeypatch.setattr(search, "_STAGE_SIZES", (first_stage, 3 * first_stage))
    monkeypatch.setattr(search, "_FIRST_GROUP_SIZE", first_stage - 1)
    rng = random.Random(4)

    def random_text():
        return "".join(rng.choice(WORDS) + rng.choice(["", " "]) for _ in range(4))

    texts_by_run = {}
    for number in range(24):
        run = f"run{number:02}"
        prompts = [random_text() + PADDING * rng.randrange(2), random_text() + PADDING]
        answer = random_text()
        texts_by_run[run] = [*prompts, answer]
        request = question(messages=[{"role": "user", "content": prompt} for prompt in prompts])
        body = json.dumps(request, ensure_ascii=rng.random() < 0.5).encode()
        write(home, exchange(body, completion(answer), labels=Labels(run)))
    drain()

    def runs_containing(phrase):
        newest_first = reversed(texts_by_run.items())
        return [run for run, texts in newest_first if any(phrase.casefold() in text.casefold() for text in texts)]

    for _ in range(20):
        text = rng.choice(rng.choice(list(texts_by_run.values())))
        start = rng.randrange(4)
        phrase = text[start : start + rng.randrange(1, 14)].upper() or "zanzibar"
        assert find_all(database, q=phrase, limit=10) == runs_containing(phrase), phrase

    with_both = [run for run in runs_containing("Rome") if run in runs_containing("晴天")]
    assert find_all(database, words="rome 晴天") == with_both != []
    assert find_all(database, q="content") == find_all(database, q="u6674") == []


@pytest.mark.parametrize(
    ("text", "is_in_place"), [("Plain\n", True), ("晴 é", True), ("É", False), ("ß", False), ("\ud83d", False)]
)
def test_a_long_text_is_copied_only_if_clickhouse_cannot_fold_it(text, is_in_place):
    text += PADDING
    indexed = index_piece(json.dumps({"content": text}).encode(), ["Tool", text])
    assert indexed.whole == b"tool\n" + fold(text)
    if is_in_place:
        assert (indexed.copied, indexed.in_place) == (b"tool", [(13, len(json.dumps(text)))])
    else:
        assert (indexed.copied, indexed.in_place) == (indexed.whole, [])


def test_runs_stored_before_the_terms_table_existed_are_found(home, database, drain):
    for city in "AB":
        write(home, exchange(question(f"Travel to {city}"), completion(f"{city}!!"), labels=Labels(city)))
    write(home, exchange(question("Stay"), completion("Fine")))
    drain()
    database.execute("DROP TABLE terms")
    database.execute("DELETE FROM migrations WHERE number = 6")
    migrate(database)
    assert find_all(database, q="travel to") == ["B", "A"]
    assert find_all(database, q="zanzibar") == []


@pytest.fixture
def runs_with_common_words(home, drain):
    """202 runs with the same words, of which only the oldest and the newest have the phrase "book the hotel"."""
    tasks = ["book the hotel in Oslo, with a book", *["the hotel has no book"] * 200, "book the hotel again"]
    write(home, *(exchange(question(task), completion("Yes"), labels=Labels(f"r{n}")) for n, task in enumerate(tasks)))
    drain()


@pytest.mark.usefixtures("runs_with_common_words")
def test_only_a_search_for_a_rare_phrase_of_common_words_gives_up(database):
    page, searched_back_to = list_runs_within(database, RunFilter(q="book the hotel"), seconds=0)
    assert [run.id for run in page.runs] == ["r201"]
    assert searched_back_to == listed_runs(database, limit=160)[159].started_at
    assert find_all(database, q="book the hotel") == ["r201", "r0"]

    page, searched_back_to = list_runs_within(database, RunFilter(q="hotel in oslo"), seconds=0)
    assert ([run.id for run in page.runs], searched_back_to) == (["r0"], None)

    page, searched_back_to = list_runs_within(database, RunFilter(q="zq"), seconds=0)  # short, but no run has it
    assert (page.runs, searched_back_to) == ([], None)


def test_text_is_found_as_people_type_it(home, database, drain):
    tool_call = call("save", {"files": [{"path": "C:\\Users\\bob", "text": 'first\nsay "hi there"'}]})
    history = [{"role": "assistant", "tool_calls": [tool_call]}]
    write(
        home,
        exchange(question("Go"), completion(None, [tool_call]), labels=Labels("response")),
        exchange(question(messages=history), completion("Yes"), labels=Labels("history")),
        exchange(question("Cafe\u0301 in İzmir" + PADDING), completion("Crème"), labels=Labels("accents")),
    )
    drain()
    for text in ("C:\\Users\\bob", "C:\\\\Users", 'say "hi there"'):
        assert find_all(database, q=text) == ["history", "response"]
    for text in ("café in izmir", "İZMİR", "cre\u0300me"):
        assert find_all(database, q=text) == ["accents"]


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


@pytest.mark.parametrize("needs_reindex", [False, True], ids=["new store", "reindexed older store"])
def test_everything_that_a_page_shows_is_found(home, database, drain, monkeypatch, needs_reindex):
    story = story_with_all_kinds_of_text()
    write(home, *story.exchanges, exchange(question("Another"), completion("Hi")), events=story.events)
    if needs_reindex:
        with monkeypatch.context() as patch:
            patch.setattr(search, "extract_decoded_texts", lambda item: [])
            patch.setattr(Batch, "add_search_texts", lambda *arguments: None)
            drain()
        assert find_all(database, q="zürich") == find_all(database, q="ledger locked") == []
        append_to_journal(home, ReindexEntry([story.label], {}, None))
    drain()
    assert {text: find_all(database, q=text) for text in SHOWN} == {text: [story.label] for text in SHOWN}

    [random_id] = find_all(database, q="another")
    assert find_all(database, q=random_id[:6]) == [random_id]
    assert find_all(database, q=random_id[3:]) == []

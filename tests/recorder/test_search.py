"""Search finds what a plain look through every message would."""

import json
import random

import pytest

from playhead.schemas.exchange import Labels
from playhead.store import migrate, search
from playhead.store.findable import folded, placed
from playhead.store.listing import RunFilter, list_runs
from support.builders import exchange
from support.journals import write
from support.provider import completion, question

WORDS = ["Rome", "ROOMS", "no", "a", "ZX-48213", "x_y", "\n", '"', "\\", "%", "晴天", "Straße", "É", "é", "😀", "<b>"]
PADDING = " lorem ipsum" * 10


def found(database, **wanted):
    page, ids = list_runs(database, RunFilter(**wanted)), []
    while ids.extend(run.id for run in page.runs) or page.next:
        page = list_runs(database, RunFilter(**wanted, cursor=page.next))
    return ids


@pytest.mark.parametrize("newest", [3, 100])
def test_any_part_of_a_message_or_a_reply_is_found_in_any_case(home, database, drain, monkeypatch, newest):
    monkeypatch.setattr(search, "_NEWEST", newest)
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


def test_runs_stored_before_there_were_terms_are_found(home, database, drain, monkeypatch):
    monkeypatch.setattr(search, "_NEWEST", 1)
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

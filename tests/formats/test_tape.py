"""Writing tapes, and reading them as people save, edit and damage them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from playhead.formats.tape import read_tape
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Event, Fault, Labels
from playhead.schemas.settings import Price
from support.builders import START, exchange, recording_of, save_tape
from support.provider import completion, question


@pytest.fixture
def trip(tmp_path):
    first = question("订一间 hotel\u2028in Rome")
    second = first | {"messages": [*first["messages"], {"role": "user", "content": "and a car"}]}
    recording = recording_of(
        exchange(first, completion("Done"), labels=Labels("trip", "planner", {"a": "b"}), prices={"x": Price(1, 2)}),
        exchange(second, b"data: half", fault=Fault("stream_cut", "gone")),
        exchange(second),
        events=[Event("e1", START, "trip", "a-kind-from-the-future", {"x": [1]})],
    )
    save_tape(recording, tmp_path / "trip.jsonl")
    return recording, tmp_path / "trip.jsonl"


def contents(recording):
    return recording.run, list(recording.exchanges()), recording.events


def test_a_recording_survives_a_round_trip_through_a_tape(trip):
    recording, path = trip
    assert contents(read_tape(path)) == contents(recording)


def test_a_repeated_message_is_written_once_and_readably(trip):
    assert trip[1].read_text("utf-8").count('{"role":"user","content":"订一间 hotel') == 1


bodies = st.binary(max_size=30) | st.sampled_from(
    [
        b'{"messages":[{"a":"\\ud83d"},{"a":"\\u0000"}],"n":1.0,"big":123456789012345678901234567890}',
        b'{"messages": [ {"a":1e5} ,{"a":"\\/"},\n{"a":NaN} ], "x": "\xff"}',
        b'{"messages":[{"a":1,"a":2}, {"b":"\xc3\xa9\\u00e9"}]}',
        b'{\n  "a": [\n    1\n  ]\n}\n',
        b"[" * 10_000 + b"]" * 10_000,
        b"null",
    ]
)


@given(bodies, bodies)
def test_any_bodies_come_back_byte_for_byte(tmp_path_factory, request_body, reply):
    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    recording = recording_of(exchange(request_body, reply))
    save_tape(recording, path)
    assert contents(read_tape(path)) == contents(recording)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
        lambda text: text.rstrip().encode(),
        lambda text: "\n".join(json.dumps(json.loads(line)) for line in text.splitlines()).encode(),
    ],
    ids=["bom", "crlf", "cr", "utf-16", "blank-lines", "no-last-newline", "reformatted"],
)
def test_a_tape_as_people_save_it_reads_the_same(trip, save):
    recording, path = trip
    path.write_bytes(save(path.read_text("utf-8")))
    assert contents(read_tape(path)) == contents(recording)


@pytest.mark.parametrize(
    ("damage", "expected_text"),
    [
        (lambda lines: [*lines[:3], lines[3][:40]], "line 4 is damaged: it is not JSON"),
        (lambda lines: lines[:4], "ends at line 4 with 1 exchanges and 0 events, but its first line promises 3 and 1"),
        (lambda lines: [*lines[:2], *lines[3:]], "line 3 is damaged: it needs piece"),
        (lambda lines: [*lines[:2], "<<<<<<< HEAD", *lines[2:]], "line 3 is damaged: it is a merge conflict"),
        (lambda lines: [*lines[:4], *lines[3:]], "line 5 is damaged: step .* twice"),
        (lambda lines: [*lines[:2], "[1]", *lines[2:]], "line 3 is damaged: Expected `object`"),
        (lambda lines: lines + lines, "a second tape starts here"),
        (lambda lines: [lines[0].replace('"format":1', '"format":2'), "?"], "line 1: .* format 2.*Upgrade Playhead"),
        (lambda lines: ['{"messages": []}'], "line 1 is not the start of a tape"),
        (lambda lines: ["version https://git-lfs.github.com/spec/v1"], "git lfs pull"),
        (lambda lines: [], "is empty"),
        (lambda lines: [*lines[:-1], lines[-1].replace('"data":', '"data":' + '{"a":' * 200) + "}" * 200], "nested"),
    ],
)
def test_a_damaged_tape_is_refused_with_its_line_and_advice(trip, damage, expected_text):
    _, path = trip
    path.write_text("\n".join(damage(path.read_text("utf-8").splitlines())), "utf-8")
    with pytest.raises(PlayheadError, match=expected_text):
        read_tape(path)


def test_a_tape_cut_at_any_byte_is_refused(trip):
    _, path = trip
    whole = path.read_bytes()
    for end in range(0, len(whole) - 1, 7):
        path.write_bytes(whole[:end])
        with pytest.raises(PlayheadError, match=r"trip\.jsonl"):
            read_tape(path)


def test_a_failed_write_leaves_the_old_tape(trip):
    recording, path = trip
    before = path.read_bytes()
    recording.events.append(Event("e2", START, "trip", "broken", {"x": object()}))
    with pytest.raises(TypeError):
        save_tape(recording, path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]

"""Splitting request bodies into pieces."""

import json

from hypothesis import given
from hypothesis import strategies as st

from playhead.formats.pieces import BodySplitter, content_hash, split_body

texts = st.text(st.characters() | st.sampled_from('\ud83d\udc00"\\,[]{}: '), max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
messages = st.lists(st.dictionaries(texts, values, max_size=3), min_size=1, max_size=4)
spacings = st.sampled_from([{}, {"separators": (",", ":")}, {"separators": (" ,\t", " :\r\n")}])


@given(st.binary(max_size=60))
def test_any_bytes_rejoin(body):
    assert split_body(body).join() == body


@given(messages, values, spacings)
def test_a_request_is_split_at_its_messages_and_rejoins(messages, extra, spacing):
    body = json.dumps({"before": extra, "messages": messages, "after": extra}, **spacing).encode()
    pieces = split_body(body)
    assert pieces.join() == body
    assert {json.dumps(message, **spacing).encode() for message in messages} <= set(pieces.pieces)


@given(messages, st.data())
def test_a_damaged_request_rejoins(messages, data):
    body = json.dumps({"messages": messages, "tools": messages}).encode()
    at = data.draw(st.integers(0, len(body)))
    body = body[:at] + data.draw(st.binary(max_size=2)) + body[at + data.draw(st.integers(0, 2)) :]
    assert split_body(body).join() == body


def test_a_longer_history_repeats_the_earlier_pieces():
    history = [{"role": "user", "content": f"turn {n}"} for n in range(4)]
    early, late = (split_body(json.dumps({"messages": history[:end]}, indent=2).encode()) for end in (2, 4))
    assert late.hashes[:2] == early.hashes
    assert len(late.hashes) == 4


def test_a_body_that_is_not_a_json_object_is_one_piece():
    repeated_key = b'{"messages": [{"a": 1}], "x": 1, "messages": [{"b": 2}]}'
    for body in (b"plain", b"[" * 100_000 + b"]" * 100_000, b'{"messages": [{"a": ', repeated_key):
        assert split_body(body).pieces == (body,)


def test_a_list_of_tokens_stays_one_piece():
    assert split_body(b'{"input": [1, 2, 3]}').pieces == (b"[1, 2, 3]",)


@given(st.permutations(["model", "system", "messages", "tools"]), spacings, st.data())
def test_a_splitter_agrees_with_splitting_each_request_from_scratch(order, spacing, data):
    fields = {"model": "m", "system": "s" * 5000, "messages": [], "tools": [{"name": "a"}, {"name": "b"}]}
    splitter = BodySplitter()
    for _ in range(6):
        kept = fields["messages"][: data.draw(st.sampled_from([None, None, None, -1, 2]))]
        fields["messages"] = kept + data.draw(messages) + data.draw(st.lists(st.integers(0, 20), max_size=1))
        fields |= data.draw(st.sampled_from([{}, {}, {"model": "n" * 300}, {"tools": [{"name": "b"}]}]))
        body = json.dumps({name: fields[name] for name in order}, **spacing).encode()
        at = len(body) - data.draw(st.integers(0, 150))
        harm = data.draw(st.sampled_from([b"", b"", b"", b'"', b"]", b"1", b'],"input":[{}', b'],"messages":[{}']))
        for one in (body, body[:at] + harm + body[at:]):
            assert splitter.split(one) == (split_body(one), content_hash(one))


def test_a_splitter_hashes_only_the_end_of_a_known_history(monkeypatch):
    history = [{"content": f"{n}" * 1000} for n in range(50)]
    tools = [{"name": f"tool {n}"} for n in range(20)]
    splitter = BodySplitter()
    hashed = []
    splitter.split(json.dumps({"messages": history[:48], "tools": tools}).encode())
    body = json.dumps({"messages": history, "tools": tools}).encode()
    expected = split_body(body), content_hash(body)

    def hash_and_note(piece):
        hashed.append(piece)
        return content_hash(piece)

    monkeypatch.setattr("playhead.formats.pieces.content_hash", hash_and_note)
    assert splitter.split(body) == expected
    assert list(map(json.loads, hashed)) == history[45:]

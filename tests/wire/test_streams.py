"""Splitting streams into events, and asking a stream for its usage."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from playhead.wire.providers.registry import get_provider
from playhead.wire.responses import UsageHider
from playhead.wire.streams import SseSplitter, iter_sse_events, parse_sse_event
from support.provider import chunk, sse

lines = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), max_size=8)
events = st.lists(st.tuples(st.sampled_from(["", "delta"]), st.lists(lines, min_size=1, max_size=3)), max_size=5)
cuts = st.lists(st.integers(0, 300), max_size=20)


def encode(events, line_ending, with_comments):
    lines = []
    for name, data in events:
        if with_comments:
            lines.append(": keep-alive")
        if name:
            lines.append(f"event: {name}")
        lines += [f"data: {line}" for line in data]
        lines.append("")
    return "".join(line + line_ending for line in lines).encode()


def split_at(body, cuts):
    return [body[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(body) + 300])]


@given(events, st.sampled_from(["\n", "\r\n", "\r"]), st.booleans(), cuts)
def test_line_endings_comments_and_cuts_do_not_change_the_events(events, ending, comments, cuts):
    body = encode(events, ending, comments)
    expected = [(name, "\n".join(data).encode()) for name, data in events]
    assert [(event.name, event.data) for event in iter_sse_events(body)] == expected

    splitter = SseSplitter()
    blocks = [block for piece in split_at(body, cuts) for block in splitter.feed(piece)]
    assert b"".join(blocks) + splitter.rest() == body
    assert [(event.name, event.data) for event in filter(None, map(parse_sse_event, blocks))] == expected


@given(st.binary(max_size=80))
def test_any_bytes_give_events_in_order(body):
    ends = [event.end for event in iter_sse_events(body)]
    assert ends == sorted(set(ends))
    assert all(end <= len(body) for end in ends)


def test_an_event_has_no_size_limit():
    [event] = iter_sse_events(b"\xef\xbb\xbfdata:" + b"x" * 5_000_000 + b"\n\n")
    assert len(event.data) == 5_000_000


@given(cuts)
def test_only_the_usage_chunk_is_hidden(cuts):
    kept = sse(chunk(content='"prompt_tokens"'), chunk("stop") | {"usage": {"prompt_tokens": 1}}, "[DONE]")
    body = b"".join([*kept[:2], *sse({"choices": [], "usage": {"prompt_tokens": 1}}), kept[2]])
    hider = UsageHider()
    assert b"".join(map(hider.feed, split_at(body, [cut * 2 for cut in cuts]))) + hider.rest() == b"".join(kept)


def test_usage_is_requested_only_for_a_stream_that_lacks_it():
    request_usage = get_provider("openai-chat").request_stream_usage
    assert request_usage(b'{ "stream" : true }\n') == b'{ "stream" : true ,"stream_options":{"include_usage":true}}'
    assert request_usage(b'{"stream":true,"stream_options":{"x":1}}').endswith(b'{"x":1,"include_usage":true}}')
    for body in (b'{"stream":false}', b'{"stream":true,"stream_options":{"include_usage":true}}', b"["):
        assert request_usage(body) is None

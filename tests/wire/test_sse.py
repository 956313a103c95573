import itertools

from hypothesis import given
from hypothesis import strategies as st

from playhead.wire.responses import UsageHider, asking_for_usage
from playhead.wire.streams import SseSplitter, iter_sse_events, parse_sse_event
from support.provider import chunk, sse

lines = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), max_size=8)
events = st.lists(st.tuples(st.sampled_from(["", "delta"]), st.lists(lines, min_size=1, max_size=3)), max_size=5)
cuts = st.lists(st.integers(0, 300), max_size=20)


def spell(events, ending, comments):
    blocks = (
        [*[": keep-alive"] * comments, *[f"event: {name}"] * bool(name), *(f"data: {line}" for line in data), "", ""]
        for name, data in events
    )
    return "".join(map(ending.join, blocks)).encode()


def chunks_of(body, cuts):
    return [body[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(body) + 300])]


@given(events, st.sampled_from(["\n", "\r\n", "\r"]), st.booleans(), cuts)
def test_line_endings_comments_and_cuts_change_no_event(events, ending, comments, cuts):
    body = spell(events, ending, comments)
    expected = [(name, "\n".join(data).encode()) for name, data in events]
    assert [(event.name, event.data) for event in iter_sse_events(body)] == expected

    splitter = SseSplitter()
    blocks = [block for piece in chunks_of(body, cuts) for block in splitter.feed(piece)]
    assert b"".join(blocks) + splitter.rest() == body
    assert [(event.name, event.data) for event in filter(None, map(parse_sse_event, blocks))] == expected


@given(st.binary(max_size=80))
def test_any_bytes_give_events_in_order(body):
    ends = [event.end for event in iter_sse_events(body)]
    assert ends == sorted(set(ends))
    assert all(end <= len(body) for end in ends)


def test_an_event_has_no_size_limit():
    assert [len(event.data) for event in iter_sse_events(b"\xef\xbb\xbfdata:" + b"x" * 5_000_000 + b"\n\n")] == [
        5_000_000
    ]


@given(cuts)
def test_only_the_usage_chunk_is_hidden(cuts):
    kept = sse(chunk(content='"prompt_tokens"'), chunk("stop") | {"usage": {"prompt_tokens": 1}}, "[DONE]")
    body = b"".join([*kept[:2], *sse({"choices": [], "usage": {"prompt_tokens": 1}}), kept[2]])
    hider = UsageHider()
    assert b"".join(map(hider.feed, chunks_of(body, [cut * 2 for cut in cuts]))) + hider.rest() == b"".join(kept)


def test_usage_is_asked_for_only_by_a_stream_that_lacks_it():
    assert asking_for_usage(b'{ "stream" : true }\n') == b'{ "stream" : true ,"stream_options":{"include_usage":true}}'
    assert asking_for_usage(b'{"stream":true,"stream_options":{"x":1}}').endswith(b'{"x":1,"include_usage":true}}')
    for body in (b'{"stream":false}', b'{"stream":true,"stream_options":{"include_usage":true}}', b"["):
        assert asking_for_usage(body) is None

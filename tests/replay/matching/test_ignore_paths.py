"""What `--ignore-path` hides, and which remedy a miss suggests."""

import shlex

import pytest

from playhead.replay.matching.calls import RecordedCall
from playhead.replay.matching.matcher import Matcher
from playhead.replay.matching.misses import MISS_HINTS, distinct_misses, explain_miss, format_remedy
from playhead.replay.matching.normal_form import compile_ignores
from playhead.replay.matching.unmatched_paths import find_unmatched_paths
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Request
from support.builders import CHAT, exchange, recording_of
from support.http import as_bytes
from support.provider import completion, question


def tape_of(request):
    return recording_of(exchange(request, completion("Hi")))


def miss_of(recorded, received, patterns=(), paths=()):
    """Return the miss, or None if the requests match."""
    matcher = Matcher(tape_of(recorded), compile_ignores(patterns, paths))
    found = matcher.match("openai", Request("POST", CHAT, (), as_bytes(received)))
    return None if isinstance(found, RecordedCall) else found


def stamped(time, text="Book 2 nights", **more):
    return question(**more) | {"messages": [{"role": "user", "content": text, "meta": {"time": time}}] * 2}


@pytest.mark.parametrize("value", [2.5, "now", None, True, [1], {"a": 1}])
@pytest.mark.parametrize("path", ["messages[*].meta.time", "$.messages[*].meta", '.messages[*]["meta"].*'])
def test_a_path_hides_a_value_of_any_type_and_nothing_else(path, value):
    assert miss_of(stamped(1), stamped(value), paths=[path]) is None
    assert miss_of(stamped(1), stamped(value, "Bye"), paths=[path]).path == "messages[0].content"


def test_an_index_hides_only_that_item():
    assert miss_of(stamped(1), stamped(2), paths=["messages[0].meta.time"]).path == "messages[1].meta.time"
    assert miss_of(question(n=[1, 2]), question(n=[3, 2]), paths=["n[0]"]) is None
    assert miss_of(question(n=[1, 2]), question(n=[3, 4]), paths=["n[0]"]).path == "n[1]"


def test_an_ignored_field_may_be_absent():
    assert miss_of(question(), question(metadata={"trace": 1}), paths=["metadata.trace"]) is None
    assert miss_of(question(), question(metadata={"trace": 1, "user": 2}), paths=["metadata.trace"])


@pytest.mark.parametrize(
    "path", ["", "a[", "a[-1]", "a..b", "a.", "a b", "a[x]", "[*]", "*", 'a["\\q"]', "a." * 300 + "a"]
)
def test_a_bad_path_is_refused_with_an_example(path):
    with pytest.raises(PlayheadError, match=r"cannot ignore the path .*because .*input\[0\]\.meta\.time"):
        compile_ignores([], [path])


def test_a_path_that_matches_in_neither_run_is_found():
    paths = ["messages[*].meta.time", "messages.meta.time", "seed", "sead"]
    runs = [tape_of(stamped(1)), tape_of(stamped(1, seed=2))]
    assert find_unmatched_paths(paths, runs, []) == ["messages.meta.time", "sead"]


def paste(remedy):
    """Read the options as a shell would."""
    words = shlex.split(remedy)
    options = list(zip(words[::2], words[1::2], strict=True))
    return [[value for flag, value in options if flag == wanted] for wanted in ("--ignore", "--ignore-path")]


@pytest.mark.parametrize(
    "build",
    [
        lambda n: stamped(1798779765.5 + n),
        lambda n: question(f"3 passed in {0.25 * n}s"),
        lambda n: question(f'{{"elapsed_ms": {9 * n**3}, "city": "Rome"}}'),
        lambda n: question(f"{n * 7} ms for Rome"),
        lambda n: question(f"Request req_{'Zq81xT' * n} failed"),
        lambda n: question(user=f"{n}b9f3a52-7c1e-4d8a-9f60-2e5b7a1c3d44"),
        lambda n: question(metadata={"trace.id": n, "名前": n}),
        lambda n: question(**{f"attempt_{n}": True}) if n < 3 else question(attempt_1=False),
        lambda n: stamped(n, f"It's 2026-12-2{n}; pid={n * 411}", seed=n, user=f"u{n}"),
    ],
    ids=["number", "duration", "json", "no-word-before", "id", "uuid", "odd-keys", "new-field", "several"],
)
def test_a_pasted_remedy_works_for_this_run_and_the_next_and_hides_no_real_change(build):
    miss = miss_of(build(1), build(2))
    assert f"add {format_remedy(miss)}. " in explain_miss(miss)
    options = paste(format_remedy(miss))
    assert miss_of(build(1), build(2), *options) is None
    assert miss_of(build(1), build(3), *options) is None

    changed = build(2)
    changed["messages"] = [message | {"content": message["content"] + " for 2"} for message in changed["messages"]]
    assert miss_of(build(1), changed, *options)


@pytest.mark.parametrize(
    "received",
    [
        stamped(2, "Bye"),
        stamped(1, model="gpt-5"),
        stamped(1, tools=[]),
        stamped(1, temperature=0.5),
        stamped(1, "Book 3 nights"),
        stamped(1) | {"messages": stamped(1)["messages"][:1]},
    ],
    ids=["words", "model", "tools", "parameter", "count", "history"],
)
def test_a_real_change_gets_no_advice_to_ignore_it(received):
    explanation = explain_miss(miss_of(stamped(1), received))
    assert "--ignore" not in explanation
    assert "record the tape again" in explanation


def test_each_caller_gets_the_remedy_in_its_own_syntax():
    miss = miss_of(stamped(1, "pid=1", seed=1), stamped(2, "pid=2", seed=2))
    paths = "['messages[*].meta.time', 'seed']"
    assert format_remedy(miss, MISS_HINTS["suite"]) == f"ignore = ['{miss.ignore}'] and ignore_paths = {paths}"
    assert format_remedy(miss, MISS_HINTS["pytest"]) == f"ignore=[r'{miss.ignore}'], ignore_paths={paths}"


def test_a_retry_with_a_fresh_time_is_the_same_miss_but_another_request_is_not():
    misses = [miss_of(stamped(1), request) for request in (stamped(2), stamped(3), stamped(1, "A"), stamped(1, "B"))]
    assert distinct_misses(misses) == [misses[0], *misses[2:]]

"""Labels, session headers and traces choose a request's run."""

import pytest

from playhead.schemas.exchange import Labels
from support.builders import exchange, steps_of
from support.provider import completion, question
from support.stories import Story


def traceparent(trace):
    return {"traceparent": f"00-{trace * 32}-{'1' * 16}-01"}


def links(run):
    """The rule and the parent's number of each step that is not a tool call."""
    return [(step.linked_by, run.numbers.get(step.parent)) for step in run.steps if not step.tool]


def next_request(request, reply, *more):
    message = reply["choices"][0]["message"]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "24C"} for c in message.get("tool_calls", [])]
    rest = [*results, *({"role": "user", "content": text} for text in more)]
    return request | {"messages": [*request["messages"], message, *rest]}


def test_a_label_overrides_the_history_and_joins_unrelated_calls():
    reply = completion("Hi")
    a, b, c = steps_of(
        exchange(question(), reply, labels=Labels("mine")),
        exchange(next_request(question(), reply, "More"), reply, labels=Labels("yours")),
        exchange(question("Other"), reply, labels=Labels("mine")),
    )
    assert [(step.run, step.parent, step.linked_by) for step in (a, b, c)] == [
        ("mine", None, "label"),
        ("yours", None, "label"),
        ("mine", None, "label"),
    ]


@pytest.mark.parametrize(
    ("mine", "yours", "rule"),
    [
        ({"x-claude-code-session-id": "a"}, {"x-claude-code-session-id": "b"}, "session"),
        ({"session-id": "a"}, {"session-id": "b"}, "session"),
        (traceparent("a"), traceparent("b"), "trace"),
    ],
    ids=["claude-code", "codex", "trace"],
)
def test_a_session_or_trace_header_joins_stages_and_separates_identical_conversations(mine, yours, rule):
    story = Story(None)
    first = story.talk(headers=mine)
    second = story.talk(headers=yours)
    for talk in (first, second, second, first):
        talk.says("Hi")
        talk.hears("More")
    story.talk("A stage with no history", headers=mine).says()
    my_run, your_run = story.runs()
    assert links(my_run) == [(rule, None), ("history", 1), (rule, None)]
    assert [step.id for step in your_run.steps] == [sent.id for sent in story.exchanges[1:3]]


def test_a_new_trace_on_every_call_does_not_split_a_conversation():
    story = Story(None)
    talk = story.talk()
    for trace in "abc":
        talk.says(headers=traceparent(trace))
        talk.hears("More")
    story.talk("A side call", headers=traceparent("c")).says()
    assert links(story.run()) == [("trace", None), ("history", 1), ("history", 2), ("trace", None)]


def test_an_invalid_trace_joins_nothing():
    story = Story(None)
    for task in ("One", "Two"):
        story.talk(task, headers=traceparent("0")).says()
    assert len(story.runs()) == 2

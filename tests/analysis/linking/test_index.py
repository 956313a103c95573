"""The index of finished steps stays bounded."""

from playhead.analysis.linking import index
from playhead.analysis.reading.steps import StepReader
from playhead.formats.pieces import split_body
from playhead.schemas.settings import Config
from support.builders import exchange, steps_of
from support.provider import completion, question
from support.stories import Story


def links(run):
    """The rule and the parent's number of each step that is not a tool call."""
    return [(step.linked_by, run.numbers.get(step.parent)) for step in run.steps if not step.tool]


def next_request(request, reply, *more):
    message = reply["choices"][0]["message"]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "24C"} for c in message.get("tool_calls", [])]
    rest = [*results, *({"role": "user", "content": text} for text in more)]
    return request | {"messages": [*request["messages"], message, *rest]}


def test_the_oldest_steps_are_forgotten(monkeypatch):
    monkeypatch.setattr(index, "REMEMBERED_STEPS", 2)
    reply = completion("Hi")
    openings = [exchange(question(str(n)), reply) for n in range(3)]
    *steps, of_first, of_last = steps_of(*openings, *(exchange(next_request(question(n), reply, "More")) for n in "02"))
    assert of_first.parent is None
    assert of_last.parent == steps[2].id


def test_every_table_of_the_index_is_bounded(monkeypatch):
    monkeypatch.setattr(index, "REMEMBERED_STEPS", 10)
    story = Story(None)
    for n in range(200):
        lead = story.talk(f"Task {n}", tools=["delegate"], headers={"traceparent": f"00-{n + 1:032x}-{'1' * 16}-01"})
        lead.uses("delegate", q=f"Find out about number {n}")
        story.talk(f"Find out about number {n}").says()
        lead.says(f"Answer {n}")
    reader = StepReader(Config())
    for sent in story.exchanges:
        request, _ = reader.open(sent, split_body(sent.request.body))
        reader.read(request, sent)
    assert max(map(len, vars(reader.index).values())) < 100


def test_a_labelled_run_is_found_among_any_number_of_identical_ones(monkeypatch):
    monkeypatch.setattr(index, "_MAX_RECORDS_PER_KEY", 2)
    story = Story()
    talks = []
    for story.label in "abcd":
        talks.append(story.talk("Hi"))
        talks[-1].says("Hello")
    story.label = "a"
    talks[0].hears("More")
    talks[0].says()
    assert links(story.runs()[0]) == [("label", None), ("history", 1)]

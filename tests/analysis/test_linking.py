from datetime import timedelta

from playhead.analysis.linking import index
from playhead.schemas.exchange import Labels
from support.builders import exchange, steps_of
from support.provider import call, completion, question

OVERLOADED = {"error": {"message": "later"}}


def after(request, reply, *more):
    message = reply["choices"][0]["message"]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "24C"} for c in message.get("tool_calls", [])]
    rest = [*results, *({"role": "user", "content": text} for text in more)]
    return request | {"messages": [*request["messages"], message, *rest]}


def test_a_rewritten_echo_still_continues_its_step_even_on_another_api():
    first = exchange(question("Weather?"), completion("Let me look.\n", [call(id="call_1")]))
    echo = [
        {"type": "thinking", "thinking": "hm", "signature": "s"},
        {"type": "text", "text": "Let me "},
        {"type": "text", "text": "look.", "cache_control": {"type": "ephemeral"}},
        {"type": "tool_use", "id": "renamed", "name": "get_weather", "input": {"city": "Rome"}},
    ]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Weather?"}]},
        {"role": "assistant", "content": echo},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "renamed", "content": "24C"}]},
    ]
    one, two = steps_of(first, exchange({"system": "New orders.", "messages": messages}, path="/v1/messages"))
    assert (two.run, two.parent, two.linked_by) == (one.run, one.id, "history")
    assert (one.task, two.task, one.linked_by) == ("Weather?", None, None)


def test_the_longest_shared_history_wins():
    replies = [completion("One"), completion("Two")]
    second = after(question(), replies[0], "More")
    steps = steps_of(
        exchange(question(), replies[0]), exchange(second, replies[1]), exchange(after(second, replies[1], "x"))
    )
    assert [step.parent for step in steps] == [None, steps[0].id, steps[1].id]


def test_a_reply_goes_on_from_its_prefill():
    prefilled = {"messages": [{"role": "user", "content": "JSON?"}, {"role": "assistant", "content": "{"}]}
    one, two = steps_of(
        exchange(prefilled, completion('"a"}')), exchange(after(question("JSON?"), completion('{"a"}'), "Why?"))
    )
    assert two.parent == one.id


def test_twins_are_told_apart_by_their_call_ids():
    replies = [completion(calls=[call()]) for _ in range(2)]
    openings = [exchange(question(), reply) for reply in replies]
    a, b, then_b, then_a = steps_of(*openings, *(exchange(after(question(), reply)) for reply in reversed(replies)))
    assert a.run != b.run
    assert (then_a.parent, then_b.parent) == (a.id, b.id)


def test_twins_without_ids_get_one_continuation_each():
    reply = completion("Hi")
    turns = [question(), question(), after(question(), reply, "More"), after(question(), reply, "More")]
    a, b, then_a, then_b = steps_of(*(exchange(turn, reply) for turn in turns))
    assert (then_a.parent, then_b.parent) == (a.id, b.id)


def test_server_side_state_links_turns_that_share_no_history():
    def turn(path, reply_id, **state):
        reply = {"id": reply_id, "status": "completed", "stop_reason": "end_turn"}
        return exchange({"input": reply_id, **state}, reply, path=path)

    steps = steps_of(
        turn("/responses", "r1"),
        turn("/responses", "r2", previous_response_id="r1"),
        turn("/responses", "r3", conversation="c"),
        turn("/responses", "r4", conversation={"id": "c"}),
        turn("/responses", "r5", conversation="c"),
        turn("/v1/messages", "m1"),
        turn("/v1/messages", "m2", thread={"previous_message_id": "m1"}),
    )
    ids = [step.id for step in steps]
    assert [step.parent for step in steps] == [None, ids[0], None, ids[2], ids[3], None, ids[5]]
    assert {step.linked_by for step in steps if step.parent} == {"state"}


def test_a_label_beats_history_and_joins_unrelated_calls():
    reply = completion("Hi")
    a, b, c = steps_of(
        exchange(question(), reply, labels=Labels("mine")),
        exchange(after(question(), reply, "More"), reply, labels=Labels("yours")),
        exchange(question("Other"), reply, labels=Labels("mine")),
    )
    assert [(step.run, step.parent, step.linked_by) for step in (a, b, c)] == [
        ("mine", None, "label"),
        ("yours", None, "label"),
        ("mine", None, "label"),
    ]


def test_a_failed_call_is_retried_and_never_continued():
    reply = completion(calls=[call()])
    second = after(question(), reply)
    one, failed, retry, again = steps_of(
        exchange(question(), reply),
        exchange(second, OVERLOADED, status=429),
        exchange(second | {"temperature": 0}, completion("Done")),
        exchange(second, completion("Done")),
    )
    assert (retry.run, retry.parent, retry.retry_of) == (one.run, one.id, failed.id)
    assert again.retry_of is None


def test_another_prompt_or_a_much_later_call_is_no_retry():
    failed = exchange(question(), OVERLOADED, status=500)
    reviewer = {"messages": [{"role": "system", "content": "Review."}, *question()["messages"]]}
    late = exchange(question(), started_at=failed.started_at + timedelta(hours=1))
    assert len({step.run for step in steps_of(failed, exchange(reviewer), late)}) == 3


def test_the_linker_forgets_the_oldest_steps(monkeypatch):
    monkeypatch.setattr(index, "REMEMBERED_STEPS", 2)
    reply = completion("Hi")
    openings = [exchange(question(str(n)), reply) for n in range(3)]
    *steps, of_first, of_last = steps_of(*openings, *(exchange(after(question(n), reply, "More")) for n in "02"))
    assert (of_first.parent, of_last.parent) == (None, steps[2].id)

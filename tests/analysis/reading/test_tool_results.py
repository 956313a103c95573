"""Results are read from the next request, and make one step with the call that they answer."""

from typing import NamedTuple

import pytest

from support.provider import call, completion
from support.replies import RESPONSES, response, user
from support.stories import Story

RETRY_PROMPT = "\nNow let's retry: take care not to repeat previous errors!"


class Use(NamedTuple):
    name: str
    arguments: object
    result: str | None
    failed: bool


def tool_uses(run):
    return [
        Use(step.tool.name, step.tool.arguments, step.tool.result, bool(step.error)) for step in run.steps if step.tool
    ]


def call_in_text(talk, report, *calls):
    talk.asks(*calls)
    talk.messages[-1] = {"role": "assistant", "content": f"Calling tools:\n{talk.messages[-1]['tool_calls']}"}
    talk.hears(report)


def test_each_call_is_one_step_under_the_response_that_asked_for_it():
    story = Story()
    talk = story.talk(tools=["get_weather"])
    asker = talk.asks(("get_weather", {"city": "Paris"}), ("get_weather", {"city": "Rome"}))
    long = "24C " * 5000
    talk.gets("18C", long)
    talk.messages[-2:] = talk.messages[:-3:-1]  # results may come in any order
    talk.fails(wait=5)
    talk.says(wait=2)
    run = story.run()
    assert tool_uses(run) == [
        ("get_weather", {"city": "Paris"}, "18C", False),
        ("get_weather", {"city": "Rome"}, long, False),
    ]
    assert [(step.n, step.kind, step.parent, step.gap_ms, step.latency_ms) for step in run.steps] == [
        (1, "model", None, None, 100),
        (2, "tool", asker, None, None),
        (3, "tool", asker, None, None),
        (4, "model", asker, 4900, 100),
        (5, "model", asker, 1900, 100),
    ]
    assert run.step_count == 5
    assert run.model_calls == 3
    assert run.tool_calls == 2


@pytest.mark.parametrize("ids", [("0", "0"), ("", "")], ids=["the same", "none"])
def test_results_are_matched_without_unique_ids(ids):
    story = Story()
    talk = story.talk()
    calls = [call("get_weather", {"city": city}) | {"id": id} for city, id in zip(("Paris", "Rome"), ids, strict=True)]
    reply = completion(calls=calls)
    talk.send(reply)
    talk.messages.append(reply["choices"][0]["message"])
    talk.gets("18C", "24C")
    talk.says()
    assert [use.result for use in tool_uses(story.run())] == ["18C", "24C"]
    assert story.found() == []


def test_a_result_named_by_an_id_still_answers_its_call():
    story = Story()
    task = {"parts": [{"text": "List"}]}
    asking = {"role": "model", "parts": [{"functionCall": {"name": "ls", "args": {}}}]}
    result = {"parts": [{"functionResponse": {"name": "call_1338", "response": {"result": "a.txt"}}}]}
    for contents, content in (([task], asking), ([task, asking, result], {"parts": [{"text": "One"}]})):
        reply = {"candidates": [{"content": content, "finishReason": "STOP"}]}
        story.send({"contents": contents}, reply, path="/models/m:generateContent")
    assert tool_uses(story.run()) == [("ls", {}, '{"result":"a.txt"}', False)]
    assert story.found() == []


def test_a_call_that_no_recorded_response_made_is_a_step():
    story = Story()
    talk = story.talk()
    talk.messages.append(completion(calls=[call("book_hotel")])["choices"][0]["message"])
    talk.gets("Error: full")
    talk.fails()
    talk.says()
    assert tool_uses(story.run()) == [("book_hotel", {"city": "Rome"}, "Error: full", True)]
    assert story.found() == [("tool_error", False), ("rate_limited", True)]


def test_a_shell_call_that_the_provider_ran_expects_no_result():
    shell = {"call_id": "c1", "status": "completed"}
    first = response(
        shell | {"type": "shell_call", "environment": {"type": "container_reference"}},
        shell | {"type": "shell_call_output", "id": "sho_1", "output": [{"stderr": "Error: no such file"}]},
        "There is none.",
    )
    tools = {"tools": [{"type": "shell"}]}
    story = Story(None)
    story.send(tools | {"input": [user("Look")]}, first, path=RESPONSES)
    story.send(tools | {"input": [user("Look"), *first["output"], user("Thanks")]}, response("Bye"), path=RESPONSES)
    run = story.run()
    assert run.status == "clean"
    assert [step.linked_by for step in run.steps] == [None, "history"]


def test_a_shell_call_that_the_client_ran_gets_its_output_as_the_result():
    asked = response({"type": "shell_call", "call_id": "c1"})
    tools = {"tools": [{"type": "shell"}]}
    told = {"type": "shell_call_output", "call_id": "c1", "id": "sho_1", "status": "completed", "output": "a.txt"}
    story = Story()
    story.send(tools | {"input": [user("Look")]}, asked, path=RESPONSES)
    story.send(tools | {"input": [user("Look"), *asked["output"], told]}, response("One file."), path=RESPONSES)
    assert story.found() == []
    assert story.run().steps[1].tool.result == "a.txt"


def test_results_that_are_appended_to_the_last_message_are_read():
    story = Story(None)
    talk = story.talk(tools=["get_weather", "book_hotel"])
    talk.asks(("get_weather", {"city": "Rome"}))
    talk.messages[-1] = {"role": "assistant", "content": f"Calling tools:\n{talk.messages[-1]['tool_calls']}"}
    seen = "Observation:\n24C"
    talk.hears(seen)
    for _ in range(2):
        talk.asks(("book_hotel", {"city": "Rome"}))
        seen += f"\nError:\nError executing tool 'book_hotel' with arguments {{'city': 'Rome'}}: down{RETRY_PROMPT}"
        talk.messages[-2:] = [{"role": "user", "content": seen}]
    talk.asks(("final_answer", {}))
    run = story.run()
    assert [(use.name, use.failed) for use in tool_uses(run)] == [
        *(("get_weather", False), ("book_hotel", True), ("book_hotel", True), ("final_answer", False))
    ]
    assert run.cause.message == 'book_hotel(city="Rome") failed: down'
    assert run.cause.guess is False


def test_a_code_agents_calls_are_read_from_its_echo():
    story = Story(None)
    talk = story.talk()
    thought = "Thought: I will look it up.\n<code>print(weather('Rome'))"
    talk.says(thought)
    listed = [{"id": "call_1", "function": {"name": "python_interpreter", "arguments": "print(weather('Rome'))"}}]
    talk.messages[-1] = {"role": "assistant", "content": f"{thought}</code>\nCalling tools:\n{listed}"}
    talk.hears(f"Call id: call_1\nError:\nCode execution failed: NameError{RETRY_PROMPT}")
    talk.says()
    assert tool_uses(story.run()) == [
        ("python_interpreter", "print(weather('Rome'))", "Code execution failed: NameError", True)
    ]


def test_a_react_prompt_that_grows_is_one_run_with_its_tools():
    story = Story(None)
    prompt = "Answer with Action and Action Input.\nQuestion: Rome?\nThought:"
    for result in ("24C", "错误：没有房间", None):
        said = f' I need step {len(prompt)}.\nAction: lookup\nAction Input: {{"n": {len(prompt)}}}'
        story.talk(prompt).says(said if result else "Final Answer: warm")
        prompt += f"{said}\nObservation: {result}\nThought:"
    assert [(use.name, use.result, use.failed) for use in tool_uses(story.run())] == [
        ("lookup", "24C", False),
        ("lookup", "错误：没有房间", True),
    ]


def test_smolagents_running_out_of_steps_is_a_limit():
    story = Story()
    talk = story.talk()
    for _ in range(4):
        call_in_text(talk, "Observation:\nSunny", ("weather", {}))
    talk.messages[-1]["content"] += "\nBased on the above, please provide an answer to the following user task:\nGo"
    talk.says()
    assert story.found() == [("loop", False), ("limit", False)]
    assert tool_uses(story.run())[-1].result == "Sunny"


def test_of_two_calls_in_text_only_the_one_that_raised_has_failed():
    story = Story()
    talk = story.talk()
    error = f"Error:\nError executing tool 'weather' with arguments {{'city': 'Atlantis'}}: no{RETRY_PROMPT}"
    call_in_text(talk, error, ("weather", {"city": "Rome"}), ("weather", {"city": "Atlantis"}))
    talk.says()
    rome, _ = tool_uses(story.run())
    assert rome.result is None
    assert not rome.failed
    assert story.run().cause.message == 'weather(city="Atlantis") failed: no'
    assert story.run().cause.guess is False


@pytest.mark.parametrize(("last", "recovered"), [("I give up", False), ("<code>final_answer(3)", True)])
def test_a_response_that_the_agent_cannot_parse_counts_as_bad_arguments(last, recovered):
    story = Story()
    talk = story.talk()
    for n in range(3):
        talk.says(f"No code here, take {n}")
        talk.hears(f"Error:\nError in code parsing: no code block{RETRY_PROMPT}")
    talk.says(last)
    assert story.found() == [*[("bad_arguments", recovered)] * 3, ("repeated_error", recovered)]

import pytest

from playhead.schemas.settings import ToolSettings
from support.provider import call, completion
from support.stories import Story

PLEA = "\nNow let's retry: take care not to repeat previous errors!"


def uses(run):
    return [(s.tool.name, s.tool.arguments, s.tool.result, bool(s.error)) for s in run.steps if s.tool]


def test_each_call_is_one_step_under_the_reply_that_asked():
    story = Story()
    talk = story.talk(tools=["get_weather"])
    asker = talk.asks(("get_weather", {"city": "Paris"}), ("get_weather", {"city": "Rome"}))
    talk.gets("18C", long := "24C " * 5000)
    talk.messages[-2:] = talk.messages[:-3:-1]  # results may come in any order
    talk.fails(wait=5)
    talk.says(wait=2)
    run = story.run()
    assert uses(run) == [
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
    assert (run.step_count, run.model_calls, run.tool_calls) == (5, 3, 2)


@pytest.mark.parametrize("ids", [("0", "0"), ("", "")], ids=["the same", "none"])
def test_results_find_their_calls_without_good_ids(ids):
    story = Story()
    talk = story.talk()
    calls = [call("get_weather", {"city": city}) | {"id": id} for city, id in zip(("Paris", "Rome"), ids, strict=True)]
    talk.send(reply := completion(calls=calls))
    talk.messages.append(reply["choices"][0]["message"])
    talk.gets("18C", "24C")
    talk.says()
    assert ([use[2] for use in uses(story.run())], story.found()) == (["18C", "24C"], [])


def test_a_result_named_by_an_id_still_answers_its_call():
    story, task = Story(), {"parts": [{"text": "List"}]}
    asking = {"role": "model", "parts": [{"functionCall": {"name": "ls", "args": {}}}]}
    result = {"parts": [{"functionResponse": {"name": "call_1338", "response": {"result": "a.txt"}}}]}
    for contents, content in (([task], asking), ([task, asking, result], {"parts": [{"text": "One"}]})):
        reply = {"candidates": [{"content": content, "finishReason": "STOP"}]}
        story.send({"contents": contents}, reply, path="/models/m:generateContent")
    assert (uses(story.run()), story.found()) == ([("ls", {}, '{"result":"a.txt"}', False)], [])


def test_a_call_that_no_recorded_reply_made_is_a_step_too():
    story = Story()
    talk = story.talk()
    talk.messages.append(completion(calls=[call("book_hotel")])["choices"][0]["message"])
    talk.gets("Error: full")
    talk.fails()
    talk.says()
    assert uses(story.run()) == [("book_hotel", {"city": "Rome"}, "Error: full", True)]
    assert story.found() == [("tool_error", False), ("rate_limited", True)]


def test_calls_in_prose_and_a_message_that_grows_in_place():
    story = Story(None)
    talk = story.talk(tools=["get_weather", "book_hotel"])
    talk.asks(("get_weather", {"city": "Rome"}))
    talk.messages[-1] = {"role": "assistant", "content": f"Calling tools:\n{talk.messages[-1]['tool_calls']}"}
    talk.hears(seen := "Observation:\n24C")
    for _ in range(2):
        talk.asks(("book_hotel", {"city": "Rome"}))
        seen += f"\nError:\nError executing tool 'book_hotel' with arguments {{'city': 'Rome'}}: down{PLEA}"
        talk.messages[-2:] = [{"role": "user", "content": seen}]
    talk.asks(("final_answer", {}))
    run = story.run()
    assert [(use[0], use[3]) for use in uses(run)] == [
        *(("get_weather", False), ("book_hotel", True), ("book_hotel", True), ("final_answer", False))
    ]
    assert (run.cause.message, run.cause.guess) == ('book_hotel(city="Rome") failed: down', False)


def test_a_code_agents_calls_are_read_from_its_echo():
    story = Story(None)
    talk = story.talk()
    talk.says(thought := "Thought: I will look it up.\n<code>print(weather('Rome'))")
    listed = [{"id": "call_1", "function": {"name": "python_interpreter", "arguments": "print(weather('Rome'))"}}]
    talk.messages[-1] = {"role": "assistant", "content": f"{thought}</code>\nCalling tools:\n{listed}"}
    talk.hears(f"Call id: call_1\nError:\nCode execution failed: NameError{PLEA}")
    talk.says()
    assert uses(story.run()) == [
        ("python_interpreter", "print(weather('Rome'))", "Code execution failed: NameError", True)
    ]


def test_a_react_prompt_that_grows_is_one_run_with_its_tools():
    story, prompt = Story(None), "Answer with Action and Action Input.\nQuestion: Rome?\nThought:"
    for result in ("24C", "错误：没有房间", None):
        said = f' I need step {len(prompt)}.\nAction: lookup\nAction Input: {{"n": {len(prompt)}}}'
        story.talk(prompt).says(said if result else "Final Answer: warm")
        prompt += f"{said}\nObservation: {result}\nThought:"
    assert [(use[0], *use[2:]) for use in uses(story.run())] == [
        ("lookup", "24C", False),
        ("lookup", "错误：没有房间", True),
    ]


@pytest.mark.parametrize(
    ("result", "line", "class_"),
    [
        ("An error occurred while running the tool. Please try again. Error: timed out", None, "retryable"),
        ("Tool 'book' failed after 2 attempts with PermissionError: no", None, "fatal"),
        ("Unknown city.\n\nFix the errors and try again.", "Unknown city.", "strategy"),
        ("Error invoking tool 'book' with kwargs {'a': 1} with error:\n a: wrong", "a: wrong", "strategy"),
        ("MCP error -32602: no such room", None, "fatal"),
    ],
    ids=["agents-sdk", "langchain", "pydantic-ai", "langgraph", "mcp"],
)
def test_a_frameworks_own_wording_is_no_guess(result, line, class_):
    story = Story()
    talk = story.talk()
    talk.uses("book", result)
    talk.says()
    cause = story.run().cause
    assert (cause.message, cause.guess, cause.class_) == (f"book() failed: {line or result}", False, class_)


def test_a_tools_error_pattern_takes_the_place_of_guessing():
    story = Story(tools={"book": ToolSettings(error_pattern="state=(declined|void)")})
    talk = story.talk()
    for name, result in (("book", "Error: rate is 0.2%"), ("other", "state=declined"), ("book", "id=7 state=declined")):
        talk.uses(name, result)
    talk.says()
    run = story.run()
    assert ([use[3] for use in uses(run)], run.cause.guess) == ([False, False, True], False)


def test_an_error_pattern_takes_linear_time_over_the_whole_result():
    story = Story(tools={"book": ToolSettings(error_pattern="(?i).*(a+)+failed.*")})
    talk = story.talk()
    talk.uses("book", "a" * 10**6 + "\ud83d")
    talk.uses("book", "a" * 10**6 + "FAILED", n=2)
    talk.says()
    assert [use[3] for use in uses(story.run())] == [False, True]


def in_prose(talk, report, *calls):
    talk.asks(*calls)
    talk.messages[-1] = {"role": "assistant", "content": f"Calling tools:\n{talk.messages[-1]['tool_calls']}"}
    talk.hears(report)


def test_a_prose_agent_that_runs_out_of_steps():
    story = Story()
    talk = story.talk()
    for _ in range(4):
        in_prose(talk, "Observation:\nSunny", ("weather", {}))
    talk.messages[-1]["content"] += "\nBased on the above, please provide an answer to the following user task:\nGo"
    talk.says()
    assert (story.found(), uses(story.run())[-1][2]) == ([("loop", False), ("limit", False)], "Sunny")


def test_of_two_calls_in_prose_only_the_one_that_raised_has_failed():
    story = Story()
    talk = story.talk()
    error = f"Error:\nError executing tool 'weather' with arguments {{'city': 'Atlantis'}}: no{PLEA}"
    in_prose(talk, error, ("weather", {"city": "Rome"}), ("weather", {"city": "Atlantis"}))
    talk.says()
    assert uses(story.run())[0][2:] == (None, False)
    assert (story.run().cause.message, story.run().cause.guess) == ('weather(city="Atlantis") failed: no', False)


@pytest.mark.parametrize(("last", "recovered"), [("I give up", False), ("<code>final_answer(3)", True)])
def test_a_reply_that_the_agent_cannot_parse(last, recovered):
    story = Story()
    talk = story.talk()
    for n in range(3):
        talk.says(f"No code here, take {n}")
        talk.hears(f"Error:\nError in code parsing: no code block{PLEA}")
    talk.says(last)
    assert story.found() == [*[("bad_arguments", recovered)] * 3, ("repeated_error", recovered)]

"""A reply that did not end well is a finding, and one that did is none."""

import pytest

from support.builders import CHAT
from support.provider import completion, question, sse
from support.replies import GEMINI, MESSAGES, RESPONSES, candidate, message, response, user
from support.stories import Story


def chat(reason):
    reply = completion("Hi")
    reply["choices"][0]["finish_reason"] = reason
    return reply


def incomplete(reason):
    return response(status="incomplete", incomplete_details=reason and {"reason": reason})


@pytest.mark.parametrize(
    ("path", "reply", "found"),
    [
        (CHAT, chat("eos"), []),
        (CHAT, chat("insufficient_system_resource"), [("failed_reply", True)]),
        (MESSAGES, message("{", stop="schema_enforcement_failed"), [("failed_reply", False)]),
        (MESSAGES, message("So far", stop="server_timeout"), [("truncated", False)]),
        (MESSAGES, message("So far", stop="pause_turn"), []),
        (RESPONSES, incomplete("max_messages"), [("truncated", False)]),
        (RESPONSES, incomplete(None), [("failed_reply", False)]),
        (RESPONSES, response(status="cancelled"), [("failed_reply", False)]),
        (GEMINI, {"promptFeedback": {"blockReason": "JAILBREAK"}}, [("refusal", False)]),
        (GEMINI, candidate(finish="MODEL_ARMOR"), [("refusal", False)]),
        (GEMINI, [candidate(finish="UNEXPECTED_TOOL_CALL")], [("failed_reply", False)]),
        (GEMINI, candidate(finish="MALFORMED_FUNCTION_CALL"), [("bad_arguments", False)]),
    ],
)
def test_only_a_known_success_is_clean(path, reply, found):
    (story := Story()).send(question(), b"".join(sse(*reply)) if isinstance(reply, list) else reply, path=path)
    assert [(one.kind, one.guess) for one in story.run().findings] == found


def test_a_result_with_the_status_failed_is_an_error():
    asked = message({"type": "tool_use", "id": "t1", "name": "pay", "input": {}}, stop="tool_use")
    told = user([{"type": "tool_result", "tool_use_id": "t1", "content": "no", "status": "failed"}])
    (story := Story()).send({"messages": [user("Pay")]}, asked, path=MESSAGES)
    story.send({"messages": [user("Pay"), asked, told]}, message("Sorry"), path=MESSAGES)
    assert story.found() == [("tool_error", False)]


def test_geminis_calls_in_pieces_are_joined():
    def piece(*arguments, **more):
        return candidate({"functionCall": {"partialArgs": list(arguments), **more}}, finish=None)

    chunks = [
        piece(name="book", willContinue=True),
        piece({"jsonPath": "$.stay.city", "stringValue": "Ro", "willContinue": True}, willContinue=True),
        piece({"jsonPath": "$.stay.city", "stringValue": "me"}, willContinue=True),
        piece({"jsonPath": "$.beds[0]", "numberValue": 2}, {"jsonPath": "$['a view']", "boolValue": False}),
        piece({"jsonPath": "$.tip", "nullValue": "NULL_VALUE"}, name="pay"),
        candidate({"functionCall": {}}),
    ]
    (story := Story()).send({}, b"".join(sse(*chunks)), path=GEMINI)
    assert [(call.name, call.arguments) for call in story.run().steps[0].tool_calls] == [
        ("book", {"stay": {"city": "Rome"}, "beds": [2], "a view": False}),
        ("pay", {"tip": None}),
    ]


def test_a_shell_that_the_provider_ran_needs_no_answer_and_its_echo_is_none():
    shell = {"call_id": "c1", "status": "completed"}
    first = response(
        shell | {"type": "shell_call", "environment": {"type": "container_reference"}},
        shell | {"type": "shell_call_output", "id": "sho_1", "output": [{"stderr": "Error: no such file"}]},
        "There is none.",
    )
    tools = {"tools": [{"type": "shell"}]}
    (story := Story(None)).send(tools | {"input": [user("Look")]}, first, path=RESPONSES)
    story.send(tools | {"input": [user("Look"), *first["output"], user("Thanks")]}, response("Bye"), path=RESPONSES)
    run = story.run()
    assert (run.status, [step.linked_by for step in run.steps]) == ("clean", [None, "history"])


@pytest.mark.parametrize("api", ["anthropic", "responses"])
def test_the_turn_after_a_compaction_follows_the_turn_before_it(api):
    story = Story(None)

    def turn(history, *said):
        if api == "anthropic":
            story.send({"messages": history}, reply := message(*said), path=MESSAGES)
            return [reply]
        story.send({"input": history}, reply := response(*said), path=RESPONSES)
        return reply["output"]

    summary = {"type": "compaction", "content" if api == "anthropic" else "encrypted_content": "A move to Ghent."}
    history = [user("I am moving."), *turn([user("I am moving.")], "When?"), user("In May.")]
    history = [*turn(history, summary, "Fine."), user("Which van?")]
    turn([*history, *turn(history, "A big one."), user("Thanks")], "Bye")
    run = story.run()
    assert (run.findings, [step.linked_by for step in run.steps]) == ((), [None, "history", "compaction", "history"])
    assert run.steps[2].parent == run.steps[1].id


@pytest.mark.parametrize("by_id", [False, True])
def test_a_call_for_a_compaction_joins_its_run_and_tells_the_results_in_it(by_id):
    story = Story(None)
    asked = response({"type": "function_call", "call_id": "c1", "name": "pay", "arguments": "{}"})
    first = story.send({"input": [user("Pay")]}, asked, path=RESPONSES)
    told = {"type": "function_call_output", "call_id": "c1", "output": "Error: declined"}
    packed = response(user("Pay"), {"type": "compaction", "encrypted_content": "c2VhbGVk"})
    story.send({"model": "gpt-5", "input": [user("Pay"), *asked["output"], told]}, packed, path=f"{RESPONSES}/compact")
    history = {"previous_response_id": packed["id"], "input": "Go on"} if by_id else {"input": packed["output"]}
    story.send(history, response("It was declined."), path=RESPONSES)
    run = story.run()
    assert (story.found(), run.steps[-1].parent, run.usage.input_tokens) == ([("tool_error", False)], first, 3000)


def test_a_shell_that_the_client_ran_is_answered_by_its_output():
    asked, tools = response({"type": "shell_call", "call_id": "c1"}), {"tools": [{"type": "shell"}]}
    told = {"type": "shell_call_output", "call_id": "c1", "id": "sho_1", "status": "completed", "output": "a.txt"}
    (story := Story()).send(tools | {"input": [user("Look")]}, asked, path=RESPONSES)
    story.send(tools | {"input": [user("Look"), *asked["output"], told]}, response("One file."), path=RESPONSES)
    assert (story.found(), story.run().steps[1].tool.result) == ([], "a.txt")

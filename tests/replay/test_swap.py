"""Real SDKs, answered through another API."""

import pytest

from playhead.replay.recordings import read_ended_run
from playhead.schemas.settings import Config
from support.builders import CHAT
from support.http import JSON, fetch
from support.processes import KEY
from support.provider import ANSWER, failing, model, question, says
from support.sdk_agent import AGENTS
from support.sdk_types import check_request
from support.stories import Story

NAMES = {"openai-chat": "openai", "openai-responses": "openai", "anthropic": "anthropic", "gemini": "gemini"}


def recorded(bench, api, stream):
    provider = bench.serve(model, NAMES[api])
    with bench.agent() as run:
        AGENTS[api](stream, base_url=f"{run.url}/{NAMES[api]}", api_key=KEY)
    provider.seen.clear()
    return run.recording, provider


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("source", AGENTS)
def test_each_sdk_is_answered_by_each_api_with_its_agent_and_without(bench, source, stream):
    recording, first = recorded(bench, source, stream)
    for target in AGENTS:
        up = bench.serve(model)
        bench.configure(
            f'upstreams.up = {{ api = "{target}", api_key_env = "UP" }}\nprices."*" = {{ input = 1, output = 0 }}'
        )
        bench.env["UP"] = "the-key-of-up"
        with bench.agent(recording, model="up/other") as run:
            assert AGENTS[source](stream, base_url=f"{run.url}/{NAMES[source]}", api_key=KEY) == ANSWER
        for report in (run.report, bench.engine(recording)):
            assert (report.verdict, report.text, report.after.cost_usd) == ("same", ANSWER, 0.0002), report.reason
        assert (len(up.seen), first.seen) == (4, [])
        for request in up.seen:
            assert (KEY in f"{request.headers}{request.path}", "the-key-of-up" in str(request.headers)) == (False, True)
            assert "previous_response_id" not in request.json
            if target != source:
                check_request(target, request.json)
        with bench.agent(run.recording) as again:
            AGENTS[source](stream, base_url=f"{again.url}/{NAMES[source]}", api_key=KEY)
        assert again.report.verdict == "same"
    assert read_ended_run(run.recording, Config()).steps[0].route.reason == "the replay sent the call to 'up/other'"


def test_a_fork_rebuilds_the_history_that_only_the_tape_had(bench):
    recording, provider = recorded(bench, "openai-responses", stream=True)
    with bench.agent(recording, live_from=3) as run:
        AGENTS["openai-responses"](True, base_url=f"{run.url}/openai", api_key=KEY)
    [request] = provider.seen
    assert [item.get("type") for item in request.json["input"]] == [None, "function_call", "function_call_output"]
    assert (run.report.verdict, request.headers["authorization"]) == ("same", f"Bearer {KEY}")


def test_another_apis_error_reaches_the_agent_in_its_own_shape_and_proves_nothing(bench):
    (story := Story()).talk("Hello").says()
    bench.serve(failing(529), "anthropic")
    with bench.agent(story.recording(), model="anthropic/m") as run:
        reply = fetch(run.port, "POST", f"/openai{CHAT}", question(), JSON)
        run.exit_code = 1
    assert (reply.status, reply.json["error"]["message"]) == (529, "playhead: anthropic/m said: it is down")
    assert (run.report.verdict, run.report.cause, run.report.exit_status) == ("inconclusive", None, 3)


def test_only_leaves_the_judge_on_the_tape_or_with_its_own_model(bench):
    story = Story()
    story.talk("Write").says("draft", module="writer")
    story.talk("draft").says("good", module="judge")
    own = bench.serve(says("bad"), "openai")
    for draft, judged in (("draft", "good"), ("other", "bad")):
        bench.serve(says(draft))
        with bench.agent(story.recording(), model="up/m", only=("writer",), system="New.") as run:
            said, headers = "Write", JSON | {"authorization": f"Bearer {run.env['OPENAI_API_KEY']}"}
            for module in ("writer", "judge"):
                reply = fetch(
                    run.port, "POST", f"/openai{CHAT}", question(said), headers | {"x-playhead-module": module}
                )
                said = reply.json["choices"][0]["message"]["content"]
        assert said == judged
    assert [(one.json, one.headers["authorization"]) for one in own.seen] == [(question("other"), None)]

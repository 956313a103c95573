"""boto3 and Anthropic's Bedrock client, through real `playhead` processes, to a Bedrock that checks signatures."""

import subprocess
import sys
from urllib.parse import quote

import pytest

from support.bedrock import ACCOUNT, API_KEY, CLAUDE, NO_METADATA, SECRET_KEY, TOKEN, bedrock
from support.bedrock_agent import LOOPS, TASK
from support.http import PATIENCE
from support.processes import SDK_AGENT, support_program
from support.provider import ANSWER, ARGUMENTS, model

pytestmark = pytest.mark.slow

AGENT = support_program("bedrock_agent")
AWS = ACCOUNT | NO_METADATA | {"AWS_DEFAULT_REGION": "eu-west-3"}


def record(workspace, server, *loops, **env):
    options = ["--save", "trip.jsonl", "--upstream", f"bedrock={server.url}"]
    return workspace.cli("run", *options, "--", *AGENT, *loops, **env)


def test_every_form_is_recorded_read_and_replayed_with_no_account(workspace, upstream):
    server = upstream(bedrock)
    loops = [*LOOPS, "anthropic"]
    assert record(workspace, server, *loops, **AWS).stdout.splitlines() == [ANSWER] * len(loops)
    assert all("/eu-west-3/bedrock/" in seen.headers["authorization"] for seen in server.seen)

    run = workspace.show()
    calls = [step for step in run["steps"] if step["kind"] == "model"]
    assert (run["title"], run["model_calls"], run["tool_calls"]) == (TASK, 10, 5)
    assert {(step["api"], step["requested_model"]) for step in calls} == {("bedrock", CLAUDE)}
    assert [step["tool_calls"][0]["arguments"] for step in calls[::2]] == [ARGUMENTS] * 5
    assert [step["text"] for step in calls[1::2]] == [ANSWER] * 5
    assert run["cost_usd"] == pytest.approx(10 * 495e-6)
    signature = server.seen[0].headers["authorization"].rpartition("=")[2]
    assert [name for secret in (SECRET_KEY, TOKEN, signature) for name in workspace.files_holding(secret)] == []

    metadata = upstream(lambda request: (404, {}, b""))
    replayed = workspace.cli(
        "replay", "trip.jsonl", "--", *AGENT, *loops, AWS_EC2_METADATA_SERVICE_ENDPOINT=metadata.url
    )
    assert replayed.stdout.count(ANSWER) >= len(loops)
    assert (len(server.seen), metadata.seen) == (10, [])


def test_an_api_key_passes_through_and_is_not_recorded(workspace, upstream):
    server = upstream(bedrock)
    record(
        workspace, server, "converse", AWS_BEARER_TOKEN_BEDROCK=API_KEY, AWS_DEFAULT_REGION="us-east-1", **NO_METADATA
    )
    assert {seen.headers["authorization"] for seen in server.seen} == {f"Bearer {API_KEY}"}
    assert workspace.files_holding(API_KEY) == []
    workspace.cli("replay", "trip.jsonl", "--", *AGENT, "converse", **NO_METADATA)
    workspace.cli("replay", "trip.jsonl", "--", *AGENT, "converse", AWS_BEARER_TOKEN_BEDROCK=API_KEY, **NO_METADATA)


def test_a_bedrock_agent_runs_on_other_models(workspace, upstream):
    server, other = upstream(bedrock), upstream(model)
    record(workspace, server, *LOOPS, **AWS)
    to_openai = ["--model", "openai/gpt-4o-mini", "--upstream", f"openai={other.url}/v1"]
    replayed = workspace.cli("replay", "trip.jsonl", *to_openai, "--", *AGENT, *LOOPS, **NO_METADATA)
    assert replayed.stdout.count(ANSWER) >= 4
    assert [(seen.path, seen.headers["authorization"]) for seen in other.seen] == [("/v1/chat/completions", None)] * 8

    server.seen.clear()
    to_nova = ["--model", "bedrock/amazon.nova-lite-v1:0", "--upstream", f"bedrock={server.url}"]
    workspace.cli("replay", "trip.jsonl", *to_nova, "--", *AGENT, *LOOPS, **AWS)
    assert {seen.path.removesuffix("-stream") for seen in server.seen} == {"/model/amazon.nova-lite-v1%3A0/converse"}


@pytest.mark.parametrize("loop", ["converse-stream", "invoke"])
def test_a_tape_runs_on_its_own_model_with_no_agent(workspace, upstream, loop):
    server = upstream(bedrock)
    record(workspace, server, loop, **AWS)
    options = ["--model", "recorded", "--upstream", f"bedrock={server.url}"]
    workspace.cli("replay", "trip.jsonl", *options, **AWS)
    recorded, replayed = server.seen[1], server.seen[3]
    assert (replayed.path, replayed.json["messages"][1]) == (recorded.path, recorded.json["messages"][1])


def test_an_openai_agent_runs_on_bedrock(workspace, upstream):
    server = upstream(bedrock)
    agent = [*SDK_AGENT, "openai-chat", "stream"]
    workspace.record(upstream(model), *agent)
    options = ["--model", f"bedrock/{CLAUDE}", "--upstream", f"bedrock={server.url}"]
    assert ANSWER in workspace.cli("replay", "trip.jsonl", *options, "--", *agent, **AWS).stdout
    assert [seen.path.rpartition("/")[2] for seen in server.seen] == ["converse-stream"] * 2
    assert workspace.show()["cost_usd"] == pytest.approx(2 * 495e-6)


def test_serve_signs_for_its_owner_but_not_once_it_is_shared(workspace, upstream):
    server = upstream(bedrock)
    for options, calls in [((), 2), (("--no-auth",), 0)]:
        server.seen.clear()
        serve = workspace.serve("--upstream", f"bedrock={server.url}", *options, **AWS)
        endpoint = {"AWS_ENDPOINT_URL_BEDROCK_RUNTIME": f"http://127.0.0.1:{serve.port}/bedrock"}
        agent = workspace.spawn([*AGENT, "converse-stream"], AWS | endpoint, stderr=subprocess.PIPE, text=True)
        _, errors = agent.communicate(timeout=PATIENCE)
        assert len(server.seen) == calls
        found = serve.api(f"runs?q={quote(ANSWER)}")["runs"]
        assert [(run["title"], run["model_calls"] >= 2) for run in found] == [(TASK, True)]
        serve.stop()
    assert "(AccessDeniedException)" in errors
    assert "this server is shared" in errors


def test_a_command_that_reads_the_api_key_itself_is_told_why_it_is_gone_and_has_it_in_a_replay(workspace, upstream):
    reads_key = [sys.executable, "-c", "import os; os.environ['AWS_BEARER_TOKEN_BEDROCK']"]
    failed = workspace.cli("run", "--", *reads_key, exits=1, AWS_BEARER_TOKEN_BEDROCK=API_KEY)
    assert "export it under another name" in failed.stderr

    agent = [*SDK_AGENT, "openai-chat", "stream"]
    workspace.record(upstream(model), *agent)
    checks = 'test -n "$AWS_BEARER_TOKEN_BEDROCK" && test -z "$AWS_ACCESS_KEY_ID" && exec "$@"'
    workspace.cli("replay", "trip.jsonl", "--", "sh", "-c", checks, "sh", *agent, AWS_BEARER_TOKEN_BEDROCK=API_KEY)


def test_a_replay_keeps_a_guardrail_or_says_that_it_cannot(workspace, upstream):
    server, other = upstream(bedrock), upstream(model)
    record(workspace, server, "invoke", **AWS)
    tape = workspace.folder / "trip.jsonl"
    guardrail = "x-amzn-bedrock-guardrailidentifier"
    tape.write_text(tape.read_text().replace('"amz-sdk-request"', f'"{guardrail}"'))

    workspace.cli("replay", "trip.jsonl", "--model", "recorded", "--upstream", f"bedrock={server.url}", **AWS)
    assert server.seen[-1].headers[guardrail]
    to_openai = ["--model", "openai/gpt-4o-mini", "--upstream", f"openai={other.url}/v1"]
    replayed = workspace.cli("replay", "trip.jsonl", *to_openai)
    assert f"the header {guardrail}" in replayed.stdout + replayed.stderr

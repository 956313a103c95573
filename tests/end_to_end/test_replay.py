"""`playhead replay` on real processes: an offline replay plays responses as they were, and notices any change."""

import gzip
import json
import shlex
import sys

import pytest
from msgspec.structs import replace

from playhead.schemas.exchange import Fault, Response
from support.builders import exchange, recording_of, save_tape
from support.http import JSON, SSE
from support.processes import EXAMPLE_AGENT, KEY, SDK_AGENT, SMALL_AGENT
from support.provider import ANSWER, chunk, completion, model, question, says, sse
from support.sdk_agent import AGENTS

pytestmark = pytest.mark.slow


def replay(workspace, *command, options=(), exits=0, source="trip.jsonl", **env):
    """Replay with no key and no base URL in the environment. Return the ended process and the report."""
    done = workspace.cli("replay", source, "--report", "report.json", *options, "--", *command, exits=exits, **env)
    return done, json.loads((workspace.folder / "report.json").read_text("utf-8"))


def python(code):
    return [sys.executable, "-c", code]


@pytest.mark.parametrize("api", AGENTS)
def test_each_sdk_replays_plain_and_streamed_with_no_key(workspace, upstream, api):
    provider = upstream(model)
    agent = shlex.join([*SDK_AGENT, api])
    both = ["sh", "-c", f"{agent} && {agent} stream"]
    assert workspace.record(provider, *both).stdout == f"{ANSWER}\n" * 2
    done, report = replay(workspace, *both)
    assert done.stdout == f"{ANSWER}\n" * 2
    assert (report["verdict"], report["basis"], report["text"], report["unused"]) == ("same", "requests", ANSWER, 0)
    assert [(step["kind"], step["source"]) for step in report["steps"]] == [("model", "tape")] * 4
    assert len(provider.seen) == 4
    assert "really run again: get_weather" in done.stderr


def test_a_429_and_a_gzipped_response_replay_in_turn_and_a_miss_reaches_the_sdk(workspace, upstream):
    packed = gzip.compress(json.dumps(completion("Hi")).encode())
    replies = iter([(429, {"retry-after-ms": "1"}, {}), (200, JSON | {"content-encoding": "gzip"}, packed)])
    workspace.record(upstream(lambda request: next(replies)), *EXAMPLE_AGENT, "Today is 2026-12-24")
    done, report = replay(workspace, *EXAMPLE_AGENT, "{input}")
    assert (done.stdout, [step["n"] for step in report["steps"]]) == ("Hi\n", [1, 2])

    done, report = replay(workspace, *EXAMPLE_AGENT, "Today is 2026-12-25", exits=1)
    [miss] = report["misses"]  # one, so the SDK did not retry it
    assert (miss["path"], miss["recorded"], miss["received"]) == (
        "messages[0].content",
        "Today is 2026-12-24",
        "Today is 2026-12-25",
    )
    assert "openai.BadRequestError" in done.stderr
    assert "  - Today is 2026-12-24\n  + Today is 2026-12-25\n" in done.stderr

    done, _ = replay(workspace, *EXAMPLE_AGENT, "Today is 2026-12-25", options=["--ignore", miss["ignore"]])
    assert done.stdout == "Hi\n"


def test_only_the_same_calls_and_exit_code_are_the_same(workspace, upstream):
    provider = upstream(lambda request: (200, JSON, completion(request.json["messages"][0]["content"] * 2)))
    workspace.record(provider, *SMALL_AGENT, "a", "b", exits=4, EXIT="4")
    live = {"EXIT": "4", "OPENAI_BASE_URL": f"{provider.url}/v1"}
    assert replay(workspace, *SMALL_AGENT, "b", "a", **live)[0].stdout == "bb\naa\n"
    for questions, env, reason in [
        ("abc", live, "messages[0].content differs"),
        ("abb", live, "step 2 was played already"),
        ("a", live, "did not make 1 of 2 recorded calls (step 2)"),
        ("ab", {}, "exited with 0, but with 4"),
        ("", live, "hard-coded base_url"),
    ]:
        _, report = replay(workspace, *SMALL_AGENT, *questions, exits=1, **env)
        assert report["verdict"] == "different"
        assert reason in report["reason"]
    assert len(provider.seen) == 2


def test_a_tape_needs_no_home_no_database_and_no_http_client(workspace, upstream):
    workspace.record(upstream(says("Hi")), *SMALL_AGENT, "a")
    fresh = workspace.folder / "fresh"
    command = ["sh", "-c", 'echo "$OPENAI_AGENTS_DISABLE_TRACING $PLAYHEAD_TASK"; "$@"', "sh", *SMALL_AGENT, "a"]
    done, _ = replay(workspace, *command, PLAYHEAD_HOME=str(fresh), PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "uvicorn" in imported
    assert imported.isdisjoint({"clickhouse_connect", "chdb", "fastapi", "aiohttp"})
    assert (done.stdout, fresh.exists()) == ("1 a\nHi\n", False)


READER = """
import http.client, json, os, sys, urllib.parse
connection = http.client.HTTPConnection(urllib.parse.urlsplit(os.environ["PLAYHEAD_URL"]).netloc)
connection.request("POST", "/openai/chat/completions", sys.argv[1])
response = connection.getresponse()
try:
    body = response.read()
except http.client.IncompleteRead as error:
    body = error.partial + b"(broken)"
print(json.dumps([response.headers["x-playhead-step"], response.headers["retry-after"], body.decode()]))
"""
[WORD] = sse(chunk(content="word"))
[USAGE] = sse({"choices": [], "usage": {"prompt_tokens": 1}})


@pytest.mark.parametrize(
    ("recorded", "wait", "body"),
    [
        ({"response": Response(200, (), WORD), "fault": Fault("stream_cut", "")}, None, WORD + b"(broken)"),
        ({"response": Response(200), "fault": Fault("abandoned", "")}, None, b"(broken)"),
        ({"response": Response(200, tuple(SSE.items()), WORD + USAGE), "usage_added": True}, None, WORD),
        ({"response": Response(429, (("retry-after", "30"),), b"{}")}, "0", b"{}"),
        ({"response": Response(429, (("retry-after", "3600"),), b"{}")}, "3600", b"{}"),
    ],
    ids=["cut", "left", "usage-hidden", "wait-shortened", "wait-that-was-refused"],
)
def test_a_response_is_played_as_the_client_first_got_it(workspace, recorded, wait, body):
    call = exchange(question(), **recorded)
    save_tape(recording_of(call), workspace.folder / "trip.jsonl")
    done, _ = replay(workspace, *python(READER), json.dumps(question()))
    assert json.loads(done.stdout) == [call.id, wait, body.decode()]


IMPATIENT = """
import openai, sys
client = openai.OpenAI(timeout=float(sys.argv[1]), max_retries=int(sys.argv[2]))
try:
    stream = client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}], stream=True)
    print("".join(event.choices[0].delta.content or "" for event in stream))
except openai.APITimeoutError:
    print("timed out")
"""
IMPATIENT_REQUEST = question("Hi", model="m", stream=True)


def test_a_call_that_timed_out_times_out_again(workspace):
    left = exchange(IMPATIENT_REQUEST, fault=Fault("abandoned", ""), latency_ms=600_000.0)
    save_tape(recording_of(left), workspace.folder / "trip.jsonl")
    assert replay(workspace, *python(IMPATIENT), "2.5", "0")[0].stdout == "timed out\n"


def test_a_timeout_that_the_sdk_retried_is_not_waited_for(workspace):
    left = exchange(IMPATIENT_REQUEST, fault=Fault("abandoned", ""), latency_ms=600_000.0)
    retry = exchange(IMPATIENT_REQUEST, WORD + b"data: [DONE]\n\n")
    retry = replace(retry, request=replace(retry.request, headers=(("x-stainless-retry-count", "1"),)))
    save_tape(recording_of(left, retry), workspace.folder / "trip.jsonl")
    done, _ = replay(workspace, *python(IMPATIENT), "600", "1")
    assert (done.stdout, done.stderr.count("\n")) == ("word\n", 1)


def test_only_the_keys_that_the_recorded_command_had_get_a_placeholder(workspace, upstream):
    command = [
        "sh",
        "-c",
        'echo "${ANTHROPIC_API_KEY:+anthropic} ${GROQ_API_KEY:+groq}"; "$@"',
        "sh",
        *SMALL_AGENT,
        "a",
    ]
    done = workspace.record(upstream(says("Hi")), *command, ANTHROPIC_API_KEY="", GROQ_API_KEY=KEY)
    assert replay(workspace, *command)[0].stdout == done.stdout == " groq\nHi\n"
    (workspace.folder / ".env").write_text(f"GROQ_API_KEY={KEY}")
    assert replay(workspace, *command)[0].stdout == " groq\nHi\n"


def test_a_key_of_unknown_origin_and_one_in_a_dotenv_file_get_placeholders(workspace, upstream):
    (workspace.folder / ".env").write_text(f"ANTHROPIC_API_KEY={KEY}")
    command = ["sh", "-c", 'echo "$OPENAI_API_KEY $ANTHROPIC_API_KEY"; "$@"', "sh", *SMALL_AGENT, "a"]
    sourced = ["env", f"OPENAI_API_KEY={KEY}", *command]
    workspace.record(upstream(says("Hi")), *sourced, OPENAI_API_KEY="", ANTHROPIC_API_KEY="")
    assert replay(workspace, *command)[0].stdout == "playhead-offline-replay playhead-offline-replay\nHi\n"


def test_a_secret_of_the_replaying_machine_causes_no_miss_and_a_redacted_step_is_named(workspace, upstream):
    questions = ["Is test_password weak?", f"Is {KEY} valid?"]
    workspace.record(upstream(says("Hi")), *SMALL_AGENT, *questions)
    done, report = replay(workspace, *SMALL_AGENT, *questions, DB_PASSWORD="test_password")
    assert report["redacted_steps"] == [2]
    assert "step 2 had a secret replaced" in done.stderr


def test_a_replay_that_missed_is_skipped_by_last_and_refused_as_a_source(workspace, upstream):
    workspace.record(upstream(says("Hi")), *SMALL_AGENT, "a")
    (workspace.folder / "last").mkdir()
    reports = [replay(workspace, *SMALL_AGENT, "b", source="last", exits=1)[1] for _ in range(2)]
    assert [report["misses"][0]["recorded"] for report in reports] == ["a", "a"]
    refusal = workspace.cli("replay", reports[0]["run"], "--", *SMALL_AGENT, "b", exits=2).stderr
    assert f"Replay run {workspace.show()['replay_of']} instead" in refusal


def test_a_service_under_via_replays_without_its_variable_or_key(workspace, upstream):
    service = upstream(lambda request: (200, {}, b"found"))
    code = "import os, sys, urllib.request as r; print(r.urlopen(os.environ['SEARCH'] + sys.argv[1]).read().decode())"
    options = ["--via", "SEARCH"]
    workspace.record(service, *python(code), f"/find?q=a&key={KEY}", options=options, SEARCH=f"{service.url}/api")
    assert replay(workspace, *python(code), "/find?key=other&q=a")[0].stdout == "found\n"
    assert replay(workspace, *python(code), "/find?q=b", exits=1)[1]["misses"][0]["path"] == "endpoint"
    assert [request.path for request in service.seen] == [f"/api/find?q=a&key={KEY}"]


def test_the_replay_of_a_stored_run_is_a_run_that_cost_nothing(workspace, upstream):
    workspace.record(upstream(says("Hi")), *SMALL_AGENT, "a")
    original = workspace.show()
    _, report = replay(workspace, *SMALL_AGENT, "a", source="last")
    run = workspace.show()
    assert (run["id"], run["replay_of"], run["cost_usd"]) == (report["run"], original["id"], 0)
    assert run["steps"][0]["id"] != original["steps"][0]["id"]


def test_repeats_are_counted_and_a_failed_replay_does_not_replace_its_tape(workspace):
    tape = workspace.folder / "trip.jsonl"
    save_tape(recording_of(exchange(question("a"), completion("Hi"))), tape)
    original_bytes = tape.read_bytes()
    # The second of three runs asks another question.
    script = 'echo >> runs; question=a; [ $(wc -l < runs) -eq 2 ] && question=b; "$@" $question'
    options = ["--repeat", "3", "--save", "trip.jsonl"]
    done, report = replay(workspace, "sh", "-c", script, "sh", *SMALL_AGENT, options=options, exits=1)
    assert (report["verdict"], len(report["misses"])) == ("different", 1)
    assert report["repeats"]["counts"] == {"same": 2, "different": 1, "inconclusive": 0}
    assert "this replay did not pass" in done.stderr
    assert tape.read_bytes() == original_bytes


def test_a_damaged_tape_or_a_wrong_option_starts_nothing(workspace):
    tape = workspace.folder / "trip.jsonl"
    save_tape(recording_of(exchange(question(), completion("Hi"))), tape)
    for options, message in [
        (["--ignore", "("], "not a regular expression"),
        (["--report", "trip.jsonl"], "would replace a tape"),
    ]:
        assert message in workspace.cli("replay", tape, *options, "--", "touch", "ran", exits=2).stderr
    tape.write_bytes(tape.read_bytes()[:-20])
    for arguments in (["replay", tape, "--", "touch", "ran"], ["import", tape]):
        assert "line 3 is damaged" in workspace.cli(*arguments, exits=2).stderr
    assert not (workspace.folder / "ran").exists()

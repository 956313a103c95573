"""Real instrumentation exports its spans to `serve`."""

import json
import secrets
import subprocess
import sys

import pytest

from support import otlp
from support.http import PATIENCE, Upstream, wait_for
from support.processes import KEY, Workspace, support_program
from support.provider import ANSWER, ARGUMENTS, model, question

pytestmark = pytest.mark.slow

TASK = "What is the weather in Rome?"
SPANS_ONLY = ["openinference", "openinference,stream", "genai", "genai,stream", "pydantic", "pydantic,openinference"]
ALSO_PROXIED = ["openinference,proxy", "genai,stream,proxy", "pydantic,genai,proxy"]
CONTENT = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "span_only"}


class TracedSite:
    """A `serve` with a provider behind it, to which the traced agents have sent their spans."""

    def __init__(self, workspace, provider, **env):
        self.workspace = workspace
        self.provider = provider
        self.serve = workspace.serve("--upstream", f"openai={provider.url}/v1", **env)

    def run_agents(self, *setups, **env):
        base_url = f"http://127.0.0.1:{self.serve.port}"
        env |= {
            "OTEL_EXPORTER_OTLP_ENDPOINT": base_url,
            "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
            "OPENAI_API_KEY": KEY,
            "PROVIDER_URL": f"{self.provider.url}/v1",
            "PROXY_URL": f"{base_url}/openai",
        }
        command = [*support_program("traced_agent"), *setups]
        process = self.workspace.spawn(command, env, stderr=subprocess.PIPE, encoding="utf-8")
        _, errors = process.communicate(timeout=3 * PATIENCE)
        assert process.returncode == 0, errors

    def run_of(self, user):
        [summary] = self.serve.api(f"runs?user={user}")["runs"]
        return self.serve.api(f"runs/{summary['id']}")

    def replay(self, run, *options, exits=0):
        self.serve.settle()
        upstream = f"anthropic={self.provider.url}"
        return self.workspace.cli("replay", run, "--upstream", upstream, *options, exits=exits, ANTHROPIC_API_KEY=KEY)


def model_with_unique_ids(request):
    """Gives each stream its own id, as providers do. With one id for all, a span could match another agent's call."""
    status, headers, body = model(request)
    if isinstance(body, dict):
        return status, headers, body
    own_id = f'"chatcmpl-{secrets.token_hex(6)}"'.encode()
    return status, headers, (event.replace(b'"c1"', own_id) for event in body)


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    with Workspace(tmp_path_factory.mktemp("traced")) as workspace, Upstream(model_with_unique_ids) as provider:
        site = TracedSite(workspace, provider)
        site.run_agents(*SPANS_ONLY, *ALSO_PROXIED, **CONTENT)
        yield site


@pytest.mark.parametrize("setup", [*SPANS_ONLY, *ALSO_PROXIED])
def test_a_tool_loop_is_one_run_in_which_each_call_counts_once(traced, setup):
    run = traced.run_of(setup)
    asking, tool, answering = run["steps"]
    assert (run["title"], run["status"], run["tags"], run["findings"]) == (TASK, "clean", {}, [])
    assert (run["usage"]["input_tokens"], run["cost_usd"]) == (200, pytest.approx(42e-6))
    assert (tool["tool"]["arguments"], "24C" in tool["tool"]["result"]) == (ARGUMENTS, True)
    assert (answering["text"], answering["parent"]) == (ANSWER, asking["id"])
    assert asking["from_span"] == answering["from_span"] == (setup in SPANS_ONLY)


def test_instrumentation_that_exports_no_content_gives_a_run_that_is_not_checked(traced):
    traced.run_agents("genai,quiet", "genai,quiet,proxy")
    run = traced.run_of("genai,quiet")
    assert (run["model_calls"], run["cost_usd"]) == (2, pytest.approx(42e-6))
    assert "Not checked" in traced.serve.get(f"/runs/{run['id']}").text
    refusal = traced.replay(run["id"], "--model", "anthropic/claude-haiku-4-5", exits=2)
    assert "CAPTURE_MESSAGE_CONTENT" in refusal.stderr
    proxied = traced.run_of("genai,quiet,proxy")
    assert (proxied["model_calls"], proxied["tags"]) == (2, {})


def test_a_run_of_spans_is_replayed_on_another_model(traced):
    traced.replay(traced.run_of("pydantic")["id"], "--model", "anthropic/claude-haiku-4-5", "--report", "report.json")
    assert json.loads((traced.workspace.folder / "report.json").read_text())["verdict"] == "same"
    sent = traced.provider.seen[-1]
    assert (sent.path, [tool["name"] for tool in sent.json["tools"]]) == ("/v1/messages", ["get_weather"])
    assert "Be brief." in json.dumps(sent.json["system"])
    assert "24C" in json.dumps(sent.json["messages"][-1])


def test_whatever_needs_the_exact_bytes_says_that_they_are_missing(traced):
    run = traced.run_of("genai")
    assert "exact bytes" in traced.replay(run["id"], "--", "true", exits=2).stderr
    assert "exact request" in traced.serve.get(f"/_pages/steps/{run['steps'][0]['id']}/curl").text
    assert "exact bytes" in traced.serve.get(f"/runs/{run['id']}").text


def test_a_retrieval_is_in_the_runs_tree_and_why_finds_a_failed_tool(traced):
    spans = [
        otlp.agent(),
        otlp.retrieval(8, start=0.5),
        otlp.chat(1, [otlp.USER], otlp.ASKS),
        otlp.tool(2, error="503"),
    ]
    spans.append(otlp.chat(3, [otlp.USER, otlp.ASKS, otlp.TOLD], otlp.DONE))
    assert traced.serve.post("/r/trip/v1/traces", otlp.export(*spans)).status == 200
    traced.serve.settle()
    assert "    search guides “hotels in Rome”: retrieval, 1 document" in traced.workspace.cli("show", "trip").stdout
    assert "Zeta has 40 rooms." in traced.serve.get("/runs/trip").text
    assert "503" in traced.workspace.cli("why", "trip").stdout


def test_an_evaluator_scores_a_run_of_spans_unless_it_has_no_content(traced):
    traced.serve.post("/r/said/v1/traces", otlp.export(otlp.chat(1, [otlp.USER], otlp.DONE, trace="1" * 32)))
    traced.serve.post("/r/unsaid/v1/traces", otlp.export(otlp.chat(1, trace="2" * 32)))
    traced.serve.settle()
    (traced.workspace.folder / "checks.py").write_text("def polite(run):\n    return 'Sorry' not in run.answers\n")
    (traced.workspace.folder / "playhead.toml").write_text('evaluators.polite.python = "checks.py:polite"')
    done = traced.workspace.cli("evaluate", "said", "unsaid", "--evaluator", "polite", exits=3)
    assert "without its messages" in done.stdout + done.stderr
    assert [traced.serve.api(f"runs/{run}")["passed"] for run in ("said", "unsaid")] == [True, None]


def test_playheads_own_export_does_not_loop_back_in(workspace, upstream):
    def send_back(request):
        sent_back.append(site.serve.post("/v1/traces", request.body, {"content-type": "application/x-protobuf"}))
        return 200, {}, b""

    sent_back = []
    collector = upstream(send_back)
    site = TracedSite(
        workspace, upstream(model), OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, OTEL_BSP_SCHEDULE_DELAY="50"
    )
    site.serve.post("/v1/traces", otlp.export(otlp.chat(1, [otlp.USER], otlp.DONE)))
    site.serve.post("/openai/chat/completions", question())
    wait_for(lambda: sent_back)
    assert [reply.status for reply in sent_back] == [200]
    assert collector.seen[0].body.count(b"playhead.step") == 1
    assert [site.serve.api(f"runs/{run['id']}")["step_count"] for run in site.serve.api("runs")["runs"]] == [1, 1]


def test_run_says_that_its_summary_leaves_out_calls_that_came_only_as_spans(workspace):
    script = (
        "import os, sys, urllib.request as web; url = os.environ['PLAYHEAD_URL'] + '/v1/traces'; "
        "web.urlopen(web.Request(url, sys.argv[1].encode(), {'content-type': 'application/json'}))"
    )
    spans = json.dumps(otlp.export(otlp.chat(1, [otlp.USER], otlp.DONE)))
    done = workspace.cli("run", "--", sys.executable, "-c", script, spans)
    run = workspace.show()
    assert run["model_calls"] == 1
    assert f"came only as a span. To see the whole run: playhead show {run['id']}" in done.stderr
    assert "made no call" not in done.stderr


def test_delete_also_finds_the_traces_that_are_not_runs(workspace):
    serve = workspace.serve()
    for trace, user in [("1" * 32, "user1"), ("2" * 32, "user2")]:
        serve.post("/v1/traces", otlp.export(otlp.span(1, f"GET /{user}", {"user.id": user}, trace=trace)))
    serve.settle()
    names = "SELECT JSONExtractString(data, 'name') FROM events"

    assert "a trace with no GenAI span" in workspace.cli("delete", "--user", "user1", exits=2).stderr
    workspace.cli("delete", "--user", "user1", "--yes")
    assert "No run matches" in workspace.cli("delete", "--older-than", "1d", "--yes").stderr
    left = workspace.cli("sql", names).stdout
    assert ("user1" in left, "user2" in left) == (False, True)
    workspace.cli("delete", "--older-than", "10m", "--yes")
    assert "user2" not in workspace.cli("sql", names).stdout

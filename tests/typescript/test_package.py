"""The npm package's `tool`, `labels`, `check` and `handoff`, with the real Vercel AI SDK."""

import json
import socket

import pytest

from support.http import JSON, wait_for
from support.manual import ROOT
from support.processes import KEY
from support.provider import ANSWER, model

pytestmark = pytest.mark.slow

AGENT = ("node", "main.js")
SCRIPT = ("node", "script.js")
IMPORTS = 'import * as playhead from "playhead"; import { ask } from "./agent.js";\n'


def replay(project, *arguments, command=AGENT, exits=0, **env):
    return project.cli("replay", "trip.jsonl", *arguments, "--", *command, exits=exits, **env)


@pytest.mark.parametrize(
    ("project", "env"),
    [("tarball", {}), ("folder", {"CLAUDE": "1", "PROGRESS": "1"})],
    indirect=["project"],
    ids=["generate", "stream"],
)
def test_a_replay_does_not_run_a_hooked_tool(project, upstream, env):
    project.record(upstream(model), *AGENT, **env)
    assert project.tool_runs() == ["get_weather"]
    [tool] = [step["tool"] for step in project.show()["steps"] if step["kind"] == "tool"]
    assert (tool["name"], tool["arguments"], tool["seen"]) == ("get_weather", {"city": "Rome"}, "hook")

    replayed = replay(project, **env)
    assert (replayed.stdout.strip(), project.tool_runs()) == (ANSWER, [])


def test_a_thrown_error_is_a_tool_error_and_is_thrown_again(project, upstream):
    project.record(upstream(model), *AGENT, BROKEN="1")
    run = project.show()
    assert (run["status"], run["cause"]["tool"]) == ("degraded", "get_weather")
    assert "RangeError: nothing is known of Rome" in run["cause"]["message"]
    project.tool_runs()

    replay(project)  # The model is sent the error's message again, or this would be a miss.
    assert project.tool_runs() == []


def test_a_mock_takes_the_place_of_the_tool(project, upstream):
    provider = upstream(model)
    project.record(provider, *AGENT)
    project.tool_runs()
    project.write("mocks.toml", '[[mock]]\ntool = "get_weather"\nerror = "the station is down"\n')
    live = {"OPENAI_BASE_URL": f"{provider.url}/v1", "OPENAI_API_KEY": KEY}
    replay(project, "--mocks", "mocks.toml", "--live-from", "miss", exits=1, **live)
    assert "the station is down" in provider.seen[-1].json["messages"][-1]["content"]
    assert project.tool_runs() == []


def test_advice_names_the_npm_package(project, upstream):
    project.record(upstream(model), *AGENT, UNHOOKED="1")
    refusal = replay(project, "--mock", "get_weather=cold", exits=2).stderr
    assert "tool() from Playhead's npm package" in " ".join(refusal.split())
    assert "@playhead" not in refusal


def test_a_tool_with_side_effects_that_lost_its_hook_does_not_run(project, upstream):
    project.configure("[tools.get_weather]\nside_effects = true\n")
    project.record(upstream(model), *AGENT)
    project.tool_runs()
    replay(project)
    assert "has lost its tool()" in replay(project, exits=1, UNHOOKED="1").stderr
    assert project.tool_runs() == []


def test_values_and_errors_come_back_as_they_were(project, upstream):
    command = ("node", "values.js")
    assert project.execute(*command) == "56 runs\n"
    assert project.record(upstream(model), *command).stdout == "56 runs\n"
    assert replay(project, command=command).stdout == "0 runs\n"


@pytest.mark.parametrize(
    ("call", "warning", "exits", "reason"),
    [
        ("tool('find', () => new (class Room {})())()", "held an instance of Room", 1, "held an instance of Room"),
        ("tool('find', () => 1)({ db: process.stdout })", "'db' is not plain data", 3, "'db' could not be compared"),
        (
            "tool('find', () => { throw Object.assign(new Error('no'), { retry() {} }); })().catch((e) => e.retry)",
            "",
            1,
            "read its error's 'retry'",
        ),
        ("tool('find', () => 1)({ at: Math.random() })", "", 1, "arguments.at"),
    ],
    ids=["result", "argument", "property", "miss"],
)
def test_what_cannot_be_replayed_fails_the_replay_even_if_it_is_swallowed(
    project, upstream, call, warning, exits, reason
):
    project.write("script.js", f'import {{ tool }} from "playhead"; await {call}.catch(() => {{}});')
    assert warning in project.record(upstream(model), *SCRIPT).stderr
    assert reason in " ".join(replay(project, command=SCRIPT, exits=exits).stderr.split())


def test_a_proxy_that_is_down_breaks_no_live_agent_and_lets_no_replay_run_a_tool(project, upstream):
    project.write(
        "script.js",
        """import { check, handoff, tool } from "playhead";
        const book = tool("book", () => "booked");
        const results = [await book().catch((error) => error.name), await book().catch((error) => error.name)];
        console.log(...results, await check("gate", Promise.resolve(0)), await handoff("help"));""",
    )
    stranger = upstream(lambda request: (200, JSON, {"result": "not Playhead"}))
    for url in (project.nowhere, stranger.url, "127.0.0.1:1"):
        live = project.execute(*SCRIPT, PLAYHEAD_URL=url)
        assert "booked booked false false" in live
        assert live.count("the tool 'book' was not recorded") == 1
        assert "ReplayError ReplayError false false" in project.execute(*SCRIPT, PLAYHEAD_REPLAY=url)


def test_a_proxy_that_hangs_is_asked_only_once(project):
    project.write(
        "script.js",
        """import { tool } from "playhead";
        const book = tool("book", (n) => n);
        console.log(...(await Promise.all([book(1), book(2)])), await book(3));""",
    )
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "1 2 3" in project.execute(*SCRIPT, PLAYHEAD_URL=f"http://127.0.0.1:{silent.getsockname()[1]}")
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


def test_a_call_from_inside_a_tool_is_skipped_with_the_tool(project, upstream):
    project.write("script.js", IMPORTS + 'console.log(await playhead.tool("research", ask)("Is Rome warm?"));')
    project.record(upstream(model), *SCRIPT)
    assert (project.folder / "trip.jsonl").read_text().count("x-playhead-within") == 3
    project.tool_runs()
    assert (replay(project, command=SCRIPT).stdout.strip(), project.tool_runs()) == (ANSWER, [])


def test_labels_follow_concurrent_work_and_reach_only_the_proxy(project, upstream):
    provider = upstream(model)
    other = upstream(lambda request: (200, JSON, {}))
    serve = project.serve("--upstream", f"openai={provider.url}/v1")
    project.write(
        "script.js",
        IMPORTS
        + """const connect = playhead.tool("connect", () => `logged in with ${process.env.DB_PASSWORD}`);
        async function work(user) {
          await ask(`Is Rome warm, asks ${user}?`);
          await fetch(process.env.OTHER_URL);
          await connect();
          if (!(await playhead.check("polite", user === "user1", { user }))) await playhead.handoff(new Error("rude"));
        }
        await playhead.labels({ tags: { flow: "a,b" } }, () =>
          Promise.all(["user1", "李"].map((user) => playhead.labels({ run: `for ${user}`, user }, () => work(user)))),
        );""",
    )
    proxy = f"http://127.0.0.1:{serve.port}"
    env = {"PLAYHEAD_URL": proxy, "OPENAI_BASE_URL": f"{proxy}/openai", "OPENAI_API_KEY": KEY, "OTHER_URL": other.url}
    assert project.execute(*SCRIPT, DB_PASSWORD="correct horse é", **env) == ""

    runs = {run["id"]: run for run in serve.api("runs")["runs"]}
    facts = {name: (run["user"], run["tags"], run["model_calls"], run["tool_calls"]) for name, run in runs.items()}
    assert facts == {"for user1": ("user1", {"flow": "a,b"}, 2, 2), "for 李": ("李", {"flow": "a,b"}, 2, 2)}
    assert "Error: rude" in json.dumps(serve.api("runs/for%20%E6%9D%8E"))
    assert "rude" not in json.dumps(serve.api("runs/for%20user1"))
    assert [name for seen in other.seen for name in seen.headers if name.startswith("x-playhead")] == []
    assert project.files_holding("correct horse") == []


def test_a_stopped_run_runs_no_tool_and_a_tool_that_never_returns_lets_the_process_end(project):
    serve = project.serve()
    project.write(
        "script.js",
        """import { RunStoppedError, tool } from "playhead";
        const wait = tool("wait", () => new Promise(() => console.log("running")));
        wait().catch((error) => console.log(error instanceof RunStoppedError));""",
    )
    url = f"http://127.0.0.1:{serve.port}/r/ticket"
    assert project.execute(*SCRIPT, PLAYHEAD_URL=url) == "running\n"
    [step] = wait_for(lambda: serve.api("runs")["runs"] and serve.api("runs/ticket")["steps"])
    assert step["tool"]["name"] == "wait"
    project.cli("stop", "ticket")
    wait_for(lambda: project.execute(*SCRIPT, PLAYHEAD_URL=url) == "true\n")


def test_wrong_use_is_refused_at_once_also_from_commonjs(project):
    project.write(
        "script.cjs",
        """const assert = require("node:assert");
        const { labels, tool, tools } = require("playhead");
        assert.throws(() => tool(() => 1), /takes a name and a function/);
        assert.throws(() => tool("a", { execute() {} }), /use playhead.tools/);
        assert.throws(() => tool("a", function* () {}), /async function/);
        assert.throws(() => tool("a", () => 1, { ignore: "id" }), /an array of names/);
        assert.throws(() => tools({ execute() {} }), /an object of tools by name/);
        assert.throws(() => tools({}, { ignore: [] }), /no tool 'ignore'/);
        assert.throws(() => labels({ run: "last" }), /a run's id/);
        assert.throws(() => labels({ userId: 1 }), /no label 'userId'/);
        console.log(JSON.stringify(labels({ run: 0, tags: { a: true } })));""",
    )
    assert json.loads(project.execute("node", "script.cjs")) == {"x-playhead-run": "0", "x-playhead-tags": "a=true"}


def test_the_source_and_a_users_program_pass_the_type_checker(project):
    assert project.execute(project.clients.tsc, "--project", ROOT / "typescript") == ""
    assert project.execute(project.clients.tsc) == ""


def test_a_key_serves_as_the_api_key_and_for_the_hook(project, upstream):
    project.configure(f'up = {{ url = "{upstream(model).url}/v1", api_key_env = "UP_KEY" }}\n')
    key = project.cli("keys", "create", "bot", "--project", "shop").stdout.strip()
    serve = project.serve(UP_KEY=KEY)
    url = f"http://127.0.0.1:{serve.port}/r/trip"
    env = {"OPENAI_BASE_URL": f"{url}/up", "OPENAI_API_KEY": key, "PLAYHEAD_URL": url, "PLAYHEAD_TOKEN": key}
    assert project.execute(*AGENT, **env).strip() == ANSWER
    [tool] = [step["tool"] for step in serve.api("runs/@shop:trip")["steps"] if step["kind"] == "tool"]
    assert tool["seen"] == "hook"

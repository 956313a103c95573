"""Recorded tests in the real Vitest."""

import pytest

from support.http import JSON
from support.processes import KEY
from support.provider import model, says

pytestmark = pytest.mark.slow

IMPORTS = """import { afterEach, beforeAll, describe, expect, test, vi } from "vitest";
import { recorded } from "playhead/vitest";
import { ask } from "./agent.js";
"""
WARM = 'test("warm", recorded(async () => { expect(await ask("Is Rome warm?")).toContain("24"); }));\n'


def tapes(project):
    return {path.stem: path.read_bytes() for path in (project.folder / "tapes").glob("*/*.jsonl")}


@pytest.mark.parametrize(("project", "pool"), [("tarball", "forks"), ("folder", "threads")], indirect=["project"])
def test_parallel_files_are_recorded_and_then_replayed_with_no_key(project, upstream, pool):
    project.write("first.test.ts", IMPORTS + WARM)
    project.write(
        "second.test.ts",
        IMPORTS
        + """const withVerb = test.extend({ verb: "Is" });
        describe("cities", () => {
          withVerb.for(["Oslo", "Lima"])("%s", recorded(async (city, { verb }) => {
            expect(verb).toBe("Is");
            await ask(`${verb} ${city} warm on day ${Math.random()}?`);
          }, { ignore: [/DAY \\S+\\?/i] }));
        });
        test("clock", recorded(async ({ onTestFinished }) => {
          vi.useFakeTimers({ now: 0 });
          onTestFinished(() => vi.useRealTimers());
          await ask(`Was Rome warm on ${new Date().toISOString()}?`);
        }));
        test("plain", () => expect(process.env.PLAYHEAD_URL).toBeUndefined());""",
    )
    options = (f"--pool={pool}", "--maxWorkers=2")
    output, _ = project.vitest(*options, provider=upstream(model), PLAYHEAD_RECORD="update")
    assert "recorded tapes/first.test/warm.jsonl (new)" in output
    assert sorted(tapes(project)) == ["cities.Lima", "cities.Oslo", "clock", "warm"]
    assert (len(project.tool_runs()), project.files_holding(KEY)) == (4, [])

    # The client is made at import, with OpenAI's own address. Were it not rerouted, the replay would block it.
    _, results = project.vitest(*options)
    assert (results, project.tool_runs()) == ({"warm": [], "Oslo": [], "Lima": [], "clock": [], "plain": []}, [])


def test_a_miss_leads_with_the_changed_words_and_update_records_only_that_tape(project, upstream):
    other = 'test("other", recorded(async () => { vi.stubEnv("STYLE", "calm"); await ask("Hi"); }));'
    project.write("agent.test.js", IMPORTS + WARM + other)
    project.vitest(provider=upstream(model), PLAYHEAD_RECORD="all")
    before = tapes(project)

    output, results = project.vitest(exits=1, STYLE="concise")
    assert results["other"] == []
    assert (
        'playhead: "brief" became "concise" in messages[0].content (step 1)\n'
        "  - You are a brief assistant.\n"
        "  + You are a concise assistant.\n"
        "If the change is intended, record the tape again: PLAYHEAD_RECORD=update npx vitest run\n"
    ) in output
    assert "APICallError" not in output

    output, _ = project.vitest(provider=upstream(says("No idea.")), exits=1, STYLE="concise", PLAYHEAD_RECORD="update")
    assert "kept tapes/agent.test/warm.jsonl" in output
    assert tapes(project) == before

    provider = upstream(says("It is 24 degrees."))
    output, _ = project.vitest(provider=provider, STYLE="concise", PLAYHEAD_RECORD="update")
    assert "updated tapes/agent.test/warm.jsonl: 1 answer changed" in output
    assert (len(provider.seen), tapes(project)["other"]) == (1, before["other"])


def test_offline_means_offline_and_nothing_passes_by_mistake(project, upstream):
    provider = upstream(model)
    lost_result = """import { tool } from "playhead";
        const find = tool("find", () => new (class Room {})());
        test("lost result", recorded(async () => ask(await find().then(() => "Found.", String))));
        """
    project.write("agent.test.js", IMPORTS + lost_result + WARM)
    project.vitest(provider=provider, PLAYHEAD_RECORD="all")
    project.tool_runs()
    project.write(
        "agent.test.js",
        IMPORTS
        + lost_result
        + """import http from "node:http";
        const tape = "tapes/agent.test/warm.jsonl";
        const warm = () => ask("Is Rome warm?");
        const url = `${process.env.OPENAI_BASE_URL}/models`;
        const agent = new http.Agent({ keepAlive: true });
        const get = (options) => new Promise((resolve) => {
          http.get(url, options, (response) => response.resume().on("end", resolve)).on("error", resolve);
        });
        beforeAll(() => get({ agent }));
        test("new connection", recorded(async () => { await get({ agent: false }); await warm(); }, { tape }));
        test("open connection", recorded(async () => { await get({ agent }); await warm(); }, { tape }));
        test("swallowed", recorded(async () => { await warm(); await ask("More?").catch(() => {}); }, { tape }));
        test("skipped call", recorded(() => {}, { tape }));
        test("own assertion", recorded(async () => { expect(await warm()).toBe("cold"); }, { tape }));
        test("mock", recorded(warm, { tape, mocks: { get_weather: new TypeError("no signal") } }));
        test("mock of a date", recorded(warm, { tape, mocks: { get_weather: new Date() } }));
        test("no tape", recorded(warm));
        test("wrong option", recorded(warm, { tape, allow_tools: [] }));
        test.concurrent("concurrent", recorded(warm, { tape }));
        test.each([1])("each", recorded(warm, { tape }));
        test("twin", recorded(warm));
        test("twin", recorded(warm));

        let resume, leftOver;
        const paused = new Promise((resolve) => (resume = resolve));
        test("timeout", { timeout: 3000 }, recorded(() => {
          leftOver = paused.then(() => Promise.allSettled([warm(), tool("late", () => 1)()]));
          return leftOver;
        }, { tape }));
        test("left over", async () => {
          resume();
          for (const { reason } of (await leftOver) ?? []) expect(reason.message).toContain("has ended");
        });
        test("still works", recorded(warm, { tape }));""",
    )
    provider.seen.clear()
    provider.answer = lambda request: (200, JSON, {})
    output, results = project.vitest(provider=provider, exits=1)
    assert (len(provider.seen), project.tool_runs()) == (1, [])  # only the request of beforeAll
    assert [name for name, failures in results.items() if not failures] == ["left over", "still works"]
    expected = {
        "new connection": f'add allowNetwork: ["127.0.0.1:{provider.server_port}"] to the options of recorded()',
        "open connection": "which an offline replay blocks",
        "swallowed": "PLAYHEAD_RECORD=update",
        "skipped call": "made no call through Playhead. Import playhead/vitest before",
        "lost result": "find cannot be replayed: its outcome held an instance of Room",
        "own assertion": "to be 'cold'",
        "mock": "no signal",
        "mock of a date": "not a value that JSON can hold",
        "no tape": "Record it: PLAYHEAD_RECORD=update npx vitest run",
        "wrong option": "unknown field `allow_tools`",
        "concurrent": "cannot be concurrent",
        "each": "test.for",
        "twin": "would share a tape",
    }
    assert [name for name, words in expected.items() if words not in results[name][0]] == [], output


def test_only_a_test_that_passed_leaves_a_tape(project, upstream):
    project.write(
        "agent.test.js",
        IMPORTS
        + WARM
        + """test("soft", recorded(async () => { expect.soft(await ask("Hi")).toBe("cold"); }));
        test("skips", recorded(async ({ skip }) => { await ask("Hi"); skip(); }));
        describe("teardown", () => {
          afterEach(() => { throw new Error("teardown failed"); });
          test("fails", recorded(() => ask("Hi")));
        });""",
    )
    project.vitest(provider=upstream(model), exits=1, PLAYHEAD_RECORD="all")
    assert list(tapes(project)) == ["warm"]


def test_a_missing_command_fails_only_the_recorded_tests(project):
    project.write("agent.test.js", IMPORTS + WARM + 'test("plain", () => {});')
    (project.folder / "bin").mkdir()
    node = project.execute("node", "--print", "process.execPath").strip()
    (project.folder / "bin" / "node").symlink_to(node)
    _, results = project.vitest(exits=1, PATH=str(project.folder / "bin"))
    assert "Install Playhead, and put it on PATH" in results["warm"][0]
    assert results["plain"] == []

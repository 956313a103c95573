"""`playhead replay --simulate` on real processes."""

import sys

import pytest

from support.processes import KEY, PLAYHEAD, support_program
from support.provider import in_turns, says

pytestmark = pytest.mark.slow

MCP_AGENT = """
import asyncio, json, os, sys, urllib.request
from mcp import Client, StdioServerParameters

async def main(command, *arguments):
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "Hi"}]}).encode()
    urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body).read()
    async with Client(StdioServerParameters(command=command, args=list(arguments))) as client:
        await client.list_tools()
        print((await client.call_tool("get_weather", {"city": os.environ["CITY"]})).structured_content)

asyncio.run(main(*sys.argv[1:]))
"""


def simulate(workspace, provider, simulator, *arguments, **env):
    options = ["--simulate", "tools", "--simulator", "sim/m", "--upstream", f"sim={simulator.url}"]
    env |= {"OPENAI_BASE_URL": f"{provider.url}/v1", "OPENAI_API_KEY": KEY}
    return workspace.cli("replay", "trip.jsonl", *options, *arguments, exits=1, **env)


def test_an_mcp_tool_is_simulated_without_starting_its_server(workspace, upstream):
    effects = workspace.folder / "effects.txt"
    server = [*PLAYHEAD, "mcp", "trip", "--", *support_program("mcp_server"), effects, "stdio"]
    agent = [sys.executable, "-c", MCP_AGENT, *server]
    provider = upstream(says("Hello"))
    workspace.record(provider, *agent, CITY="Rome")
    effects.unlink()

    simulator = upstream(says("3C"))
    done = simulate(workspace, provider, simulator, "--live-from", "miss", "--", *agent, CITY="Oslo")
    assert (done.stdout, effects.exists()) == ("{'result': '3C'}\n", False)
    assert "replay different (simulated)" in done.stderr
    assert "The weather in a city." in simulator.seen[0].body.decode()


def test_a_stored_run_shows_what_a_tool_returns_that_the_tape_never_called(workspace, upstream):
    agent = support_program("trip_agent")
    workspace.record(upstream(in_turns([("book_hotel", {"city": "Bern"})])), *agent)
    workspace.record(upstream(in_turns([("get_weather", {"city": "Rome"})])), *agent)

    provider = upstream(in_turns([("book_hotel", {"city": "Oslo"})]))
    simulator = upstream(says("booked Oslo"))
    done = simulate(workspace, provider, simulator, "--model", "recorded", "--save", "fork.jsonl")
    assert done.stdout == "booked Oslo\n"
    assert "booked Bern" in simulator.seen[0].body.decode()
    assert "tool book_hotel: simulated" in workspace.cli("show", "fork.jsonl").stdout
    assert "Simulated in B, and so not real: step 2." in workspace.cli("diff", "trip.jsonl", "fork.jsonl").stdout

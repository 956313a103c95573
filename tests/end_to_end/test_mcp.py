"""The real mcp SDK as client and server, on both transports and both revisions."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import PLAYHEAD, support_program
from support.provider import in_turns

pytestmark = pytest.mark.slow

CLIENT = support_program("mcp_client")
SERVER = support_program("mcp_server")
REVISIONS = {"auto": "2026-07-28", "legacy": "2025-11-25"}
EXPECTED_OUTPUT = """ ['get_weather', 'book_hotel', 'brochure', 'pay']
get_weather: 18C, error False, ['1/2']
get_weather: 24C, error False, ['1/2']
book_hotel: Error executing tool book_hotel: no room, error True, []
brochure: éééééééééééééééééééééééééééééééééééééééé, error False, []
asked: Pay now?
pay: paid 90, error False, []
"""
PAGES = {"stdio": 1_500_000, "sse": 100_000, "polled": 100_000}  # 3 MB on one line; the SDK takes no event over 1 MB


@pytest.mark.parametrize(("transport", "mode"), [*itertools.product(["stdio", "sse"], REVISIONS), ("polled", "legacy")])
def test_a_session_is_relayed_recorded_and_replayed_without_its_server(workspace, transport, mode):
    effects = workspace.folder / "effects.txt"
    command = [*CLIENT, mode]
    via = []
    env = {}
    pages = str(PAGES[transport])
    if transport == "stdio":
        command += [*PLAYHEAD, "mcp", "trip", "--", *SERVER, effects, "stdio"]
    else:
        server = workspace.spawn([*SERVER, effects, transport], stdout=subprocess.PIPE, text=True)
        via = ["--via", "MCP_URL"]
        env = {"MCP_URL": f"http://127.0.0.1:{server.stdout.readline().strip()}/mcp"}
    recorded = workspace.cli("run", "--save", "trip.jsonl", *via, "--", *command, PAGES=pages, **env)
    assert recorded.stdout == REVISIONS[mode] + EXPECTED_OUTPUT

    run = workspace.show()
    tools = [step for step in run["steps"] if step["kind"] == "tool"]
    assert sorted((step["tool"]["name"], step["tool"]["result"][:20], bool(step["error"])) for step in tools) == [
        ("book_hotel", "Error executing tool", True),
        ("brochure", "é" * 20, False),
        ("get_weather", "18C", False),
        ("get_weather", "24C", False),
        ("pay", "paid 90", False),
    ]
    assert {step["tool"]["seen"] for step in tools} == {"mcp"}
    assert len(tools[3]["tool"]["result"]) == PAGES[transport]
    assert len(tools[4]["tool"]["exchanges"]) == {"auto": 2, "legacy": 1}[mode]
    assert [(finding["kind"], finding["tool"]) for finding in run["findings"]] == [("tool_error", "book_hotel")]
    assert run["status"] == "degraded"
    assert run["step_count"] == len(run["steps"])

    effects.unlink()
    replayed = workspace.cli("replay", "trip.jsonl", "--", *command, PAGES=pages, REORDER="1")
    assert replayed.stdout == recorded.stdout
    assert "warning" not in replayed.stderr

    if transport == "sse":  # each revision asks in its own way, on either transport
        refused = workspace.cli("replay", "trip.jsonl", "--", *command, PAGES=pages, AGREE="no", exits=1)
        assert "agreed differs" in refused.stderr
        assert "paid 90" not in refused.stdout
    assert not effects.exists()


def test_the_example_replays_with_its_server_deleted(workspace, upstream):
    shutil.copytree(Path(__file__).parents[2] / "examples" / "mcp_trip", workspace.folder / "trip")
    weather = [("get_weather", {"city": city}) for city in ("Paris", "Rome")]
    provider = upstream(in_turns(weather, [("book_hotel", {"city": "Rome", "nights": 2})]))
    command = [sys.executable, "trip/agent.py"]
    path = f"{Path(sys.executable).parent}:{workspace.env['PATH']}"
    assert workspace.record(provider, *command, PATH=path).stdout == "Booked 2 nights in Rome.\n"

    steps = workspace.show()["steps"]
    first, second, _ = (step["id"] for step in steps if step["kind"] == "model")
    tools = [(step["tool"]["name"], step["tool"]["seen"], step["parent"]) for step in steps if step["tool"]]
    assert tools == [("get_weather", "mcp", first), ("get_weather", "mcp", first), ("book_hotel", "mcp", second)]

    (workspace.folder / "trip" / "server.py").unlink()
    done = workspace.cli("replay", "trip.jsonl", "--report", "report.json", "--", *command, PATH=path)
    assert done.stdout == "Booked 2 nights in Rome.\n"
    assert (workspace.folder / "bookings.txt").read_text() == "Rome 2\n"
    kinds = [step["kind"] for step in json.loads((workspace.folder / "report.json").read_text())["steps"]]
    assert kinds == ["model", "tool", "tool", "model", "tool", "model"]

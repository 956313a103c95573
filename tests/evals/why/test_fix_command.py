"""From a failed run to a test, with real processes."""

import sys
from pathlib import Path

import pytest

from support import provider
from support.http import JSON
from support.processes import KEY
from support.provider import call, completion

pytestmark = pytest.mark.slow

AGENT = [sys.executable, "agent.py"]
OLD_PROMPT = "You book hotels."
NEW_PROMPT = "You book hotels. Stay in Rome."


def booker(request):
    """A model that books in the wrong city, unless its prompt says otherwise."""
    messages = request.json["messages"]
    city = "Rome" if messages[0]["content"] == NEW_PROMPT else "Oslo"
    turns = [call("get_weather", {"city": "Rome"}), call("book_hotel", {"city": city})]
    done = sum(message["role"] == "tool" for message in messages)
    if done < len(turns):
        return 200, JSON, completion(calls=[turns[done]])
    return 200, JSON, completion(f"Booked in {city}.")


@pytest.mark.parametrize("command", [[], ["--", *AGENT]], ids=["engine", "command"])
def test_a_saved_fix_fails_until_the_agent_has_the_change(workspace, upstream, command):
    server = upstream(booker)
    agent = workspace.folder / "agent.py"
    agent.write_text(Path(provider.__file__).with_name("trip_agent.py").read_text())
    (workspace.folder / "playhead.toml").write_text("tools.book_hotel.side_effects = true")
    workspace.record(server, *AGENT)
    workspace.cli("score", "last", "--fail")

    fix = ["why", "last", "--replace", f"{OLD_PROMPT}={NEW_PROMPT}", "--check", "grep -q Rome", "--tries", 4]
    fix += ["--mock", "book_hotel=booked Rome", "--upstream", f"openai={server.url}"]
    assert "4 of 4 replays passed with the change" in workspace.cli(*fix, *command, OPENAI_API_KEY=KEY).stdout
    calls = len(server.seen)
    workspace.cli(*fix, "--suite", "suite.toml", *command, OPENAI_API_KEY=KEY)

    workspace.cli("test", "suite.toml", exits=1)
    agent.write_text(agent.read_text().replace(OLD_PROMPT, NEW_PROMPT))
    workspace.cli("test", "suite.toml")
    assert len(server.seen) == calls

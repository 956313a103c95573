"""Records, shows and replays one call with the installed wheel. .ci/run starts this outside the checkout."""

import sys
from pathlib import Path

import playhead
from support.http import Upstream
from support.processes import SMALL_AGENT, Workspace
from support.provider import question, says

installed = Path(playhead.__file__).parent
assert installed.is_relative_to(sys.prefix), installed
assert (installed / "py.typed").exists()

with Workspace(Path.cwd()) as workspace, Upstream(says("Hi")) as provider:
    version = workspace.spawn([Path(sys.prefix, "bin", "playhead"), "--version"])
    assert version.wait() == 0

    serve = workspace.serve("--upstream", f"up={provider.url}")
    step = serve.api(f"steps/{serve.post('/up/chat/completions', question('From the wheel')).step}")
    assert step["text"] == "Hi", step
    assert "From the wheel" in serve.get(f"/runs/{step['run']}").text
    assert [serve.get(f"/static/{name}").status for name in ("css/base.css", "js/main.js")] == [200, 200]
    assert serve.stop() == 0

    workspace.cli("export", "last", "-o", "trip.jsonl")
    assert workspace.cli("replay", "trip.jsonl", "--", *SMALL_AGENT, "From the wheel").stdout == "Hi\n"

print("The wheel recorded, showed and replayed a call.")

"""A small project for the real Claude Code and Codex, and a scripted model that has them repair it."""

import json
import os
import secrets
import shutil
import subprocess

import pytest

from support.http import JSON, SSE
from support.processes import KEY
from support.provider import sse

TASK = "Fix the failing test in calc.py"
SUBTASK = "Review the change to calc.py"
ANSWER = "The test passes now."
BROKEN = "def add(a, b):\n    return a - b\n"
FIXED = "def add(a, b):\n    return a + b\n"
BWRAP = shutil.which("bwrap")

_TEST = "sh test.sh"
_PATCH = "*** Begin Patch\n*** Update File: %s\n@@\n-    return a - b\n+    return a + b\n*** End Patch"
_CODEX_SETTINGS = """check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
features.apps = false
"""


def create_project(folder, instructions="Keep functions short.", failure="1 failed in 0.31s"):
    """Write a git repository whose test fails."""
    folder.mkdir(parents=True)
    (folder / "calc.py").write_text(BROKEN)
    (folder / "test.sh").write_text(f"grep -q 'a + b' calc.py && echo '1 passed' || {{ echo '{failure}'; exit 1; }}\n")
    for name in ("CLAUDE.md", "AGENTS.md"):
        (folder / name).write_text(instructions)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", f"Start {folder.name}"]):
        subprocess.run(["git", *arguments], cwd=folder, env={"HOME": str(folder)}, check=True)
    return folder


def quiet_environment(home, nowhere):
    """Give both clients an empty home and a dummy key. Whatever is not for this machine goes to a dead port."""
    (home / ".codex").mkdir(parents=True)
    (home / ".codex" / "config.toml").write_text(_CODEX_SETTINGS)
    return {
        "HOME": str(home),
        "ANTHROPIC_API_KEY": KEY,
        "CODEX_API_KEY": KEY,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_AUTOUPDATER": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "HTTPS_PROXY": nowhere,
        "HTTP_PROXY": nowhere,
        "NO_PROXY": "127.0.0.1",
    }


def skip_without_bubblewrap():
    """Skips the test if there can be no sandbox, unless PLAYHEAD_TEST_BWRAP demands one."""
    if os.environ.get("PLAYHEAD_TEST_BWRAP"):
        return
    trial = [BWRAP, "--dev-bind", "/", "/", "true"]
    if not BWRAP or subprocess.run(trial, capture_output=True, check=False).returncode != 0:
        pytest.skip("bubblewrap is not installed, or may not create a namespace")


class CodingModel:
    """Runs the test, edits the file by its absolute path, asks a sub-agent for a review, and runs the test again."""

    def __init__(self, project):
        self._file = str(project / "calc.py")

    def __call__(self, request):
        if request.method != "POST":
            return 404, JSON, {}
        if "messages" in request.json:
            events = _message_events(request.json["model"], self._claude_block(request.json["messages"]))
        else:
            events = _response_events(request.json["model"], self._codex_item(request.json))
        return 200, SSE, (event for event in sse(*events, named=True))

    def _claude_block(self, messages):
        turn = sum(message["role"] == "assistant" for message in messages)
        if SUBTASK in json.dumps(messages[0]):
            return [_tool_use("Bash", command="cat calc.py"), {"type": "text", "text": "It is right."}][turn]
        return [
            _tool_use("Bash", command=_TEST),
            _tool_use("Read", file_path=self._file),
            _tool_use("Edit", file_path=self._file, old_string="a - b", new_string="a + b"),
            _tool_use("Agent", description="Review", prompt=SUBTASK, run_in_background=False),
            _tool_use("Bash", command=_TEST),
            {"type": "text", "text": ANSWER},
        ][turn]

    def _codex_item(self, body):
        turn = sum(item.get("type", "").endswith("_call") for item in body["input"])
        if TASK not in json.dumps(body["input"]):
            return [_shell(body, "cat calc.py"), _said("It is right.")][turn]
        return [
            _shell(body, _TEST),
            _patch(body, _PATCH % self._file),
            _function("spawn_agent", "collaboration", task_name="review", message=SUBTASK, fork_turns="none"),
            _function("wait_agent", "collaboration"),
            _shell(body, _TEST),
            _said(ANSWER),
        ][turn]


def _tool_use(name, **arguments):
    return {"type": "tool_use", "id": f"toolu_{secrets.token_hex(8)}", "name": name, "input": arguments}


def _message_events(model, block):
    """Stream one block. A tool's arguments come in small fragments, as they do from Anthropic."""
    if block["type"] == "text":
        start, stop_reason = block | {"text": ""}, "end_turn"
        deltas = [{"type": "text_delta", "text": block["text"]}]
    else:
        start, stop_reason = block | {"input": {}}, "tool_use"
        text = json.dumps(block["input"])
        deltas = [{"type": "input_json_delta", "partial_json": text[at : at + 9]} for at in range(0, len(text), 9)]
    message = {"id": f"msg_{secrets.token_hex(8)}", "type": "message", "role": "assistant", "model": model}
    return [
        {"type": "message_start", "message": message | {"content": [], "usage": {"input_tokens": 100}}},
        {"type": "content_block_start", "index": 0, "content_block": start},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": 10}},
        {"type": "message_stop"},
    ]


def _has_plain_tools(body):
    """Codex offers older models a function for each tool. Newer ones call the tools from a script."""
    return any(tool.get("name") == "exec_command" for tool in body.get("tools", []))


def _shell(body, command):
    if _has_plain_tools(body):
        return _function("exec_command", None, cmd=command, login=False)
    return _custom("exec", f"text(await tools.exec_command({json.dumps({'cmd': command, 'login': False})}))")


def _patch(body, patch):
    if _has_plain_tools(body):
        return _custom("apply_patch", patch)
    return _custom("exec", f"text(await tools.apply_patch({json.dumps(patch)}))")


def _ids(prefix):
    return {"id": f"{prefix}_{secrets.token_hex(8)}", "call_id": f"call_{secrets.token_hex(8)}"}


def _function(name, namespace, **arguments):
    call = {"type": "function_call", "name": name, "arguments": json.dumps(arguments)} | _ids("fc")
    if namespace:
        call["namespace"] = namespace
    return call


def _custom(name, text):
    return {"type": "custom_tool_call", "name": name, "input": text} | _ids("ctc")


def _said(text):
    content = [{"type": "output_text", "text": text}]
    return {"type": "message", "id": f"msg_{secrets.token_hex(8)}", "role": "assistant", "content": content}


def _response_events(model, item):
    head = {"id": f"resp_{secrets.token_hex(8)}", "object": "response", "model": model}
    usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
    return [
        {"type": "response.created", "response": head | {"status": "in_progress", "output": []}},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": head | {"status": "completed", "output": [item], "usage": usage}},
    ]

"""Runs one of the demo's agents on a task, and prints its answer: python -m playhead.demo AGENT TASK.

The agent `chat` takes a customer's messages instead. Without any, it reads them from the file in `PLAYHEAD_TURNS`.
"""

import json
import os
import sys
from pathlib import Path

from playhead.demo.agents import AGENTS
from playhead.demo.extend_stay import extend
from playhead.demo.support_chat import chat

_AGENTS = AGENTS | {"extend": extend}
_USAGE = f"usage: python -m playhead.demo {'|'.join(_AGENTS)} TASK\n   or: python -m playhead.demo chat MESSAGE..."


def _run_agent(arguments: list[str]) -> str:
    match arguments:
        case ["chat"] if "PLAYHEAD_TURNS" in os.environ:
            return chat(json.loads(Path(os.environ["PLAYHEAD_TURNS"]).read_bytes()))
        case ["chat", *messages] if messages:
            return chat(messages)
        case [name, task] if name in _AGENTS:
            return _AGENTS[name](task)
    sys.exit(_USAGE)


if not os.environ.get("OPENAI_BASE_URL"):
    sys.exit(f"OPENAI_BASE_URL is not set. Start this under `playhead run` or `playhead replay`.\n{_USAGE}")
print(_run_agent(sys.argv[1:]))

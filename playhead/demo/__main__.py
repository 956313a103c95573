"""Runs one of the demo's agents on a task, and prints its answer: python -m playhead.demo AGENT TASK."""

import os
import sys

from playhead.demo.agents import AGENTS

if len(sys.argv) != 3 or sys.argv[1] not in AGENTS:
    sys.exit(f"usage: python -m playhead.demo {'|'.join(AGENTS)} TASK")
if not os.environ.get("OPENAI_BASE_URL"):
    sys.exit("OPENAI_BASE_URL is not set. Start this under `playhead run` or `playhead replay`.")

agent_name, task = sys.argv[1:]
print(AGENTS[agent_name](task))

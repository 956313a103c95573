"""An agent whose tools are on an MCP server, which `playhead mcp` records. It uses the OpenAI Agents SDK.

    playhead run --save trip.jsonl -- python examples/mcp_trip/agent.py
    playhead replay trip.jsonl -- python examples/mcp_trip/agent.py

The replay books nothing, and passes even with server.py deleted. Set MODEL to choose the model, and OPENAI_BASE_URL
to use any other Chat Completions server.
"""

import asyncio
import os
import sys
from pathlib import Path

from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
from agents.mcp import MCPServerStdio
from openai import AsyncOpenAI

SERVER = [sys.executable, str(Path(__file__).with_name("server.py"))]


async def main() -> None:
    set_tracing_disabled(True)
    task = sys.argv[1] if len(sys.argv) > 1 else "Book two nights in the warmer of Paris and Rome."
    model = OpenAIChatCompletionsModel(os.environ.get("MODEL", "gpt-4o-mini"), AsyncOpenAI())
    recorded_server = {"command": "playhead", "args": ["mcp", "trip", "--", *SERVER]}
    async with MCPServerStdio(recorded_server, client_session_timeout_seconds=60) as tools:
        agent = Agent(name="travel agent", instructions="You book trips.", model=model, mcp_servers=[tools])
        result = await Runner.run(agent, task)
        print(result.final_output)


if __name__ == "__main__":
    asyncio.run(main())

"""An agent whose tools are on an MCP server, on the OpenAI Agents SDK. `playhead mcp` stands before the server.

    playhead run --save trip.jsonl -- python examples/mcp_trip/agent.py
    playhead replay trip.jsonl -- python examples/mcp_trip/agent.py

The replay books nothing, and passes even with server.py deleted. MODEL names the model, and OPENAI_BASE_URL any server
that speaks Chat Completions.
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
    stand_in = {"command": "playhead", "args": ["mcp", "trip", "--", *SERVER]}
    async with MCPServerStdio(stand_in, client_session_timeout_seconds=60) as tools:
        agent = Agent(name="travel agent", instructions="You book trips.", model=model, mcp_servers=[tools])
        print((await Runner.run(agent, task)).final_output)


if __name__ == "__main__":
    asyncio.run(main())

"""A client on the real mcp SDK, which prints all that it is told.

Its arguments are the SDK's mode, and then a server's command. With no command it goes to MCP_URL.
"""

import asyncio
import os
import sys

from mcp import Client, StdioServerParameters, types


async def agree(context, params):
    print("asked:", params.message)
    return types.ElicitResult(action="accept", content={"agreed": os.environ.get("AGREE", "yes") == "yes"})


async def main(mode, command=None, *arguments):
    server = StdioServerParameters(command=command, args=list(arguments)) if command else os.environ["MCP_URL"]
    async with Client(server, mode=mode, elicitation_callback=agree) as client:
        print(client.protocol_version, [tool.name for tool in (await client.list_tools()).tools])

        async def call(name, **given):
            progress = []

            async def note(done, total, message):
                progress.append(f"{done:g}/{total:g}")

            result = await client.call_tool(name, given, progress_callback=note)
            return f"{name}: {result.content[0].text[:40]}, error {result.is_error}, {progress}"

        cities = ["Paris", "Rome"][:: -1 if os.environ.get("REORDER") else 1]
        print(*sorted(await asyncio.gather(*(call("get_weather", city=city) for city in cities))), sep="\n")
        print(await call("book_hotel", city=os.environ.get("CITY", "Rome")))
        print(await call("brochure", pages=int(os.environ.get("PAGES", 3))))
        if not os.environ.get("UNPAID"):
            print(await call("pay", amount=90))


asyncio.run(main(*sys.argv[1:]))

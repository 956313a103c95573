"""A parallel fan-out, on the openai SDK's async client: three reviews at once, then their summary.

playhead run -- python examples/fan_out.py "Sunny flat, five minutes from the beach."
"""

import asyncio
import os
import sys

from openai import AsyncOpenAI

MODEL = os.environ.get("MODEL", "gpt-4o-mini")
ASPECTS = ("accuracy", "tone", "legal risk")


async def ask(client: AsyncOpenAI, system: str, text: str) -> str:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    completion = await client.chat.completions.create(model=MODEL, messages=messages)
    return completion.choices[0].message.content or ""


async def main() -> None:
    listing = sys.argv[1] if len(sys.argv) > 1 else "Sunny flat, five minutes from the beach."
    async with AsyncOpenAI() as client:
        asked = (ask(client, "Review this listing in one line.", f"{listing}\nLook at its {one}.") for one in ASPECTS)
        reviews = await asyncio.gather(*asked)
        print(await ask(client, "Sum up these reviews.", "\n".join(reviews)))


if __name__ == "__main__":
    asyncio.run(main())

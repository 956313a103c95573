"""A fan-out: three reviews run in parallel, and a last call sums them up.

It uses the openai SDK's async client. Run it with:

    playhead run -- python examples/fan_out.py "Sunny flat, five minutes from the beach."
"""

import asyncio
import os
import sys

from openai import AsyncOpenAI

MODEL = os.environ.get("MODEL", "gpt-4o-mini")
ASPECTS = ("accuracy", "tone", "legal risk")


async def call_model(client: AsyncOpenAI, system: str, text: str) -> str:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    completion = await client.chat.completions.create(model=MODEL, messages=messages)
    return completion.choices[0].message.content or ""


async def review(client: AsyncOpenAI, listing: str, aspect: str) -> str:
    return await call_model(client, "Review this listing in one line.", f"{listing}\nLook at its {aspect}.")


async def main() -> None:
    listing = sys.argv[1] if len(sys.argv) > 1 else "Sunny flat, five minutes from the beach."
    async with AsyncOpenAI() as client:
        reviews = await asyncio.gather(*(review(client, listing, aspect) for aspect in ASPECTS))
        print(await call_model(client, "Sum up these reviews.", "\n".join(reviews)))


if __name__ == "__main__":
    asyncio.run(main())

"""Disk used by agent loops with streamed replies, against their raw bytes: .venv/bin/python benchmarks/disk.py"""

import argparse
import contextlib
import json
import random
import re
import string
import tempfile
from collections.abc import Iterator
from pathlib import Path

from playhead.recorder.on_demand import current_store, import_recording
from playhead.schemas.config import Config
from playhead.schemas.exchange import Exchange, Request, Response, new_id, now
from playhead.schemas.home import Home
from playhead.schemas.recording import Recording
from playhead.store.engines import open_clickhouse

RUNS, TURNS, RESULT_CHARACTERS, REPLY_CHARACTERS = 20, 40, 3400, 800


def passages() -> Iterator[str]:
    """Text that does not repeat: the standard library's source."""
    text = "".join(path.read_text("utf-8") for path in sorted(Path(argparse.__file__).parent.glob("*.py")))
    size = RESULT_CHARACTERS + REPLY_CHARACTERS
    return (text[at : at + size] for at in range(0, len(text), size))


def stream(said: str, chance: random.Random) -> bytes:
    """One event per word, each with the random padding that OpenAI adds."""
    head = {"id": f"chatcmpl-{new_id()}", "object": "chat.completion.chunk", "model": "gpt-4o-mini"}
    events = []
    for word in re.findall(r"\s*(?:\w+|\S)", said):
        padding = "".join(chance.choices(string.ascii_letters + string.digits, k=chance.randrange(16)))
        choices = [{"index": 0, "delta": {"content": word}, "logprobs": None, "finish_reason": None}]
        events.append(json.dumps(head | {"choices": choices, "obfuscation": padding}, separators=(",", ":")))
    return "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]).encode()


def main() -> None:
    texts, chance, raw = passages(), random.Random(0), {"requests": 0, "replies": 0}
    with tempfile.TemporaryDirectory() as folder:
        home = Home(Path(folder))
        for _ in range(RUNS):
            recording, messages = Recording(new_id()), []
            for _, text in zip(range(TURNS), texts, strict=False):
                messages.append({"role": "user", "content": text[:RESULT_CHARACTERS]})
                request = Request("POST", "/chat/completions", (), json.dumps({"messages": messages}).encode())
                response = Response(200, (), stream(text[RESULT_CHARACTERS:], chance))
                recording.add(Exchange(new_id(), now(), "openai", "", request, response=response, latency_ms=1.0))
                messages.append({"role": "assistant", "content": text[RESULT_CHARACTERS:]})
                raw["requests"] += len(request.body)
                raw["replies"] += len(response.body)
            import_recording(home, recording)
        with current_store(home, Config()):
            pass
        with contextlib.closing(open_clickhouse(home, Config())) as database:
            for table in ("pieces", "exchanges", "steps", "runs"):
                database.execute(f"OPTIMIZE TABLE {table} FINAL")
            rows = database.query("SELECT table, sum(bytes_on_disk) FROM system.parts WHERE active GROUP BY table")
    sizes = {table.decode(): size for table, size in rows}
    for name, size, before in (
        ("requests (pieces)", sizes["pieces"], raw["requests"]),
        ("replies (exchanges)", sizes["exchanges"], raw["replies"]),
        ("all tables", sum(sizes.values()), sum(raw.values())),
    ):
        print(f"{name:<20} {before / 1e6:4.0f} MB raw, {size / 1e6:.1f} MB on disk, 1/{before / size:.0f}")


if __name__ == "__main__":
    main()

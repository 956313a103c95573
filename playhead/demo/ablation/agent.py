"""A hotel chain's price desk, with five parts that can each be switched off: PLANNER=0 and so on.

It is a SIMULATION: its model is the demo's scripted provider, in which the effect of each part is planted. It needs
only the standard library, so that 1,200 trials of it start quickly.
"""

import http.client
import json
import os
import re
import sys
from urllib.parse import urlsplit

LARGE, SMALL = "demo-large", "demo-small"
RATES = {"Harbour": 80, "Garden": 95, "Station": 60, "Castle": 140, "Lakeside": 110, "Market": 75, "Alpine": 125}
HANDBOOK = [f"A night at the {hotel} costs {rate} euros." for hotel, rate in RATES.items()]
MEMORY = {guest: f"Guest {guest} has a voucher for {10 + guest} euros." for guest in range(3, 40, 3)}


def is_on(part: str) -> bool:
    return os.environ.get(part) != "0"


def ask(module: str, model: str, system: str, *paragraphs: str) -> str:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "\n\n".join(paragraphs)}]
    body = {"model": model, "messages": messages, "seed": int(os.environ.get("PLAYHEAD_SEED", 0))}
    url = urlsplit(os.environ["OPENAI_BASE_URL"])
    connection = http.client.HTTPConnection(url.netloc, timeout=60)
    headers = {"content-type": "application/json", "x-playhead-module": module}
    connection.request("POST", f"{url.path}/chat/completions", json.dumps(body), headers)
    reply = json.load(connection.getresponse())
    if "error" in reply:
        raise ConnectionError(reply["error"]["message"])
    return str(reply["choices"][0]["message"]["content"])


def answer(question: str) -> str:
    model = LARGE
    if is_on("ROUTER") and ask("router", SMALL, "Rate the question as simple or involved.", question) == "simple":
        model = SMALL
    passages = "\n".join(sorted(HANDBOOK, key=lambda passage: passage.split()[4] not in question)[:4])
    if is_on("RERANKER"):
        passages = ask("reranker", model, "Order these passages by their use for the question.", question, passages)
    context = [question, passages]
    if is_on("MEMORY") and (guest := re.search(r"[Gg]uest (\d+)", question)):
        context.append(MEMORY.get(int(guest[1]), f"Guest {guest[1]} has no voucher."))
    if is_on("PLANNER"):
        context.append(ask("planner", model, "List the steps to work out the price.", question))
    price = ask("answer", model, "Work out the price in euros, and say only the number.", *context)
    if is_on("REFLECTION"):
        price = ask(
            "reflection", model, "Look for a mistake in the draft, and give the price.", *context, f"Draft: {price}"
        )
    return price


if __name__ == "__main__":
    print(answer(sys.argv[1]))

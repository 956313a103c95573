"""An agent that quotes hotel prices. Each of its five parts can be switched off, as with PLANNER=0.

This is a SIMULATION. Its model is the demo's scripted provider, which has the effect of each part built in. The agent
uses only the standard library, so that 1,200 trials of it start quickly.
"""

import http.client
import json
import os
import re
import sys
from urllib.parse import urlsplit

LARGE_MODEL = "demo-large"
SMALL_MODEL = "demo-small"

RATES = {"Harbour": 80, "Garden": 95, "Station": 60, "Castle": 140, "Lakeside": 110, "Market": 75, "Alpine": 125}
MEMORY = {guest: f"Guest {guest} has a voucher for {10 + guest} euros." for guest in range(3, 40, 3)}
HANDBOOK = [f"A night at the {hotel} costs {rate} euros." for hotel, rate in RATES.items()]


def answer(question: str) -> str:
    """Work out the price that a question asks for."""
    model = LARGE_MODEL
    if is_enabled("ROUTER"):
        difficulty = call_model("router", SMALL_MODEL, "Rate the question as simple or involved.", question)
        if difficulty == "simple":
            model = SMALL_MODEL

    passages = retrieve_passages(question)
    if is_enabled("RERANKER"):
        system = "Order these passages by their use for the question."
        passages = call_model("reranker", model, system, question, passages)
    context = [question, passages]

    guest = re.search(r"[Gg]uest (\d+)", question)
    if is_enabled("MEMORY") and guest:
        context.append(MEMORY.get(int(guest[1]), f"Guest {guest[1]} has no voucher."))
    if is_enabled("PLANNER"):
        context.append(call_model("planner", model, "List the steps to work out the price.", question))

    price = call_model("answer", model, "Work out the price in euros, and say only the number.", *context)
    if is_enabled("REFLECTION"):
        system = "Look for a mistake in the draft, and give the price."
        price = call_model("reflection", model, system, *context, f"Draft: {price}")
    return price


def is_enabled(part: str) -> bool:
    return os.environ.get(part) != "0"


def retrieve_passages(question: str) -> str:
    """Return four passages of the handbook, starting with those for the hotels that the question names."""
    relevant = []
    others = []
    for hotel, passage in zip(RATES, HANDBOOK, strict=True):
        if hotel in question:
            relevant.append(passage)
        else:
            others.append(passage)
    return "\n".join([*relevant, *others][:4])


def call_model(module: str, model: str, system: str, *paragraphs: str) -> str:
    """Make one Chat Completions call, labelled with the part of the agent that makes it."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "\n\n".join(paragraphs)}]
    request = {"model": model, "messages": messages, "seed": int(os.environ.get("PLAYHEAD_SEED", 0))}
    headers = {"content-type": "application/json", "x-playhead-module": module}

    url = urlsplit(os.environ["OPENAI_BASE_URL"])
    connection = http.client.HTTPConnection(url.netloc, timeout=60)
    connection.request("POST", f"{url.path}/chat/completions", json.dumps(request), headers)
    response = json.load(connection.getresponse())
    if "error" in response:
        raise ConnectionError(response["error"]["message"])
    return str(response["choices"][0]["message"]["content"])


if __name__ == "__main__":
    print(answer(sys.argv[1]))

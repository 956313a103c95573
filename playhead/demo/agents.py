"""One agent for each common pattern. They are ordinary programs, and only their model is scripted.

The photo that a guest of the demo sends, drawn here as a PNG.

The travel agent's tools. Each city's booking service fails in a way of its own.

Just enough of a Chat Completions client for the demo's agents, which must need no SDK.
"""

import base64
import contextlib
import http.client
import json
import os
import socket
import sqlite3
import struct
import time
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any
from urllib.parse import urlsplit

import playhead

Json = dict[str, Any]

LARGE, SMALL, DOWN = "demo-large", "demo-small", "demo-large-eu"
_RETRIES = 2
_MOST_TURNS = 50


class ProviderError(Exception):
    pass


class Chat:
    """One conversation."""

    def __init__(self, module: str, system: str, model: str = LARGE, tools: Sequence[Json] = (), **options: int):
        self.messages: list[Json] = [{"role": "system", "content": system}]
        self._module = module
        self._body: Json = {"model": model, "messages": self.messages, **options} | ({"tools": tools} if tools else {})
        self._url = urlsplit(os.environ["OPENAI_BASE_URL"])
        self._connection = http.client.HTTPConnection(self._url.netloc, timeout=30)

    def hand_over(self, module: str, system: str, tools: Sequence[Json]) -> None:
        self._module, self._body["tools"] = module, tools
        self.messages[0] = {"role": "system", "content": system}

    def say(self, text: str) -> str:
        self.messages.append({"role": "user", "content": text})
        reply = self._complete()
        return str(reply.get("content") or reply.get("refusal") or "")

    def work(self, task: str | list[Json], functions: Mapping[str, Callable[..., str]]) -> str:
        """Runs the tools that the model asks for, until it answers."""

        def use(call: Json) -> Json:
            try:
                result = functions[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
            except (KeyError, TypeError) as error:
                result = f"Error: {type(error).__name__}: {error}"
            return {"role": "tool", "tool_call_id": call["id"], "content": result}

        self.messages.append({"role": "user", "content": task})
        for _ in range(_MOST_TURNS):
            if not (calls := self._complete().get("tool_calls")):
                return str(self.messages[-1]["content"])
            with ThreadPoolExecutor() as pool:
                self.messages += pool.map(use, calls)
        return f"No answer after {_MOST_TURNS} turns."

    def cancel(self) -> None:
        with contextlib.suppress(AttributeError, OSError):
            self._connection.sock.shutdown(socket.SHUT_RDWR)

    def _complete(self) -> Json:
        path, body = f"{self._url.path}/chat/completions", json.dumps(self._body).encode()
        headers = {"content-type": "application/json", "x-playhead-module": self._module}
        headers["x-playhead-tags"] = os.environ.get("DEMO_TAGS", "")
        headers["x-playhead-token"] = os.environ.get("PLAYHEAD_TOKEN", "")
        for attempt in range(_RETRIES + 1):
            self._connection.request("POST", path, body, headers | {"x-retry-count": str(attempt)})
            response = self._connection.getresponse()
            document = json.loads(response.read())
            if response.status == 200:
                self.messages.append(document["choices"][0]["message"])
                return self.messages[-1]
            if response.status not in (429, 503) or attempt == _RETRIES:
                break
            time.sleep(int(response.headers.get("retry-after-ms", 200)) / 1000)
        raise ProviderError(f"{response.status}: {document['error']['message']}")


def tool(name: str, description: str, **parameters: str) -> Json:
    properties = {key: {"type": kind} for key, kind in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters), "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


_NAMES = ("Grand", "Harbour", "Garden")


class Hotels:
    def __init__(self) -> None:
        self._bookings: Counter[str] = Counter()

    def get_weather(self, city: str) -> str:
        number = zlib.crc32(city.encode())
        return f"{12 + number % 14}°C, {('sunny', 'cloudy', 'light rain')[number % 3]}"

    def search_hotels(self, city: str) -> str:
        price = 90 + zlib.crc32(city.encode()) % 60
        found = [{"hotel": f"{name} {city}", "eur_per_night": price + 25 * at} for at, name in enumerate(_NAMES)]
        return json.dumps([] if city == "Atlantis" else found, ensure_ascii=False)

    def book_hotel(self, hotel: str, nights: int) -> str:
        city = hotel.partition(" ")[2]
        self._bookings[city] += 1
        reference = f"{zlib.crc32(f'{hotel} {self._bookings[city]}'.encode()):08X}"
        if city == "Reykjavik":
            raise ConnectionError("the booking service closed the connection")
        if city in ("Venice", "Naples"):
            return f"Error: 503, the booking service is unavailable (request {reference})"
        if city == "Madrid" and self._bookings[city] == 1:
            return "Error: timed out after 30 s"
        if city in ("Oslo", "杭州") and self._bookings[city] == 1:
            return "Error: no rooms left" if city == "Oslo" else "预订失败：该酒店已满房"
        return json.dumps({"booked": hotel, "nights": nights, "reference": reference}, ensure_ascii=False)


_WIDTH, _HEIGHT, _HORIZON, _SHORE = 240, 120, 66, 96


def beach_url() -> str:
    rows = b"".join(b"\0" + b"".join(bytes(_colour(x, y)) for x in range(_WIDTH)) for y in range(_HEIGHT))
    chunks = (
        (b"IHDR", struct.pack(">IIBBBBB", _WIDTH, _HEIGHT, 8, 2, 0, 0, 0)),
        (b"IDAT", zlib.compress(rows)),
        (b"IEND", b""),
    )
    png = b"\x89PNG\r\n\x1a\n" + b"".join(_chunk(*one) for one in chunks)
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _colour(x: int, y: int) -> tuple[int, int, int]:
    if y > _SHORE + (x - 120) ** 2 // 1200:
        return 238, 216, 170
    if y > _HORIZON:
        return 30, 60 + y, 190
    return (255, 226, 120) if (x - 176) ** 2 + (y - 30) ** 2 < 220 else (130 + y, 190 + y // 2, 245)


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


_SCHEMA = "CREATE TABLE bookings (city TEXT, nights INTEGER, eur REAL)"
_ROWS = [("Rome", 2, 260), ("Rome", 3, 390), ("Lisbon", 4, 420), ("Oslo", 1, 180)]
_WEATHER = tool("get_weather", "Get tomorrow's weather in a city.", city="string")
_SEARCH = tool("search_hotels", "List a city's hotels, cheapest first.", city="string")
_DESKS = {
    "billing": "You answer billing questions. Refunds take five working days.",
    "travel": "You answer questions about trips. Changes are free up to 48 hours before check-in.",
}


def trip(task: str) -> str:
    """An autonomous tool loop."""
    # The second release has a typing error in a tool's description.
    nights = "nigths" if os.environ.get("DEMO_RELEASE") == "2" else "nights"
    tools = [
        _WEATHER,
        _SEARCH,
        tool(
            "book_hotel", f"Book a room and charge the card. Give hotel and {nights}.", hotel="string", nights="integer"
        ),
    ]
    hotels = Hotels()
    functions = {name: getattr(hotels, name) for name in ("get_weather", "search_hotels", "book_hotel")}
    return Chat("travel-agent", "You book hotels. Take the cheapest that has a room.", tools=tools).work(
        task, functions
    )


def report(task: str) -> str:
    """A chain with a gate."""
    database = sqlite3.connect(":memory:")
    database.execute(_SCHEMA)
    database.executemany("INSERT INTO bookings VALUES (?, ?, ?)", _ROWS)
    writer = Chat("sql-writer", f"Write one SQLite query, and nothing else. The schema: {_SCHEMA}")
    query = writer.say(task)
    for tries_left in (1, 0):
        try:
            rows = database.execute(query).fetchall()
        except sqlite3.Error as error:
            playhead.check("sql runs", False, error)
            query = writer.say(f"That failed: {error}. Correct it.") if tries_left else query
        else:
            playhead.check("sql runs", True)
            return Chat("explainer", "Answer the question from the rows.", SMALL).say(f"{task}\nRows: {rows}")
    return "I could not answer that from the bookings."


def support(task: str) -> str:
    """A router."""
    desk = Chat("router", f"Name the desk for this message: {' or '.join(_DESKS)}.", SMALL).say(task)
    return Chat(f"{desk}-desk", _DESKS[desk], max_tokens=120).say(task)


def review(task: str) -> str:
    """A parallel fan-out."""

    def opinion(aspect: str) -> str:
        return Chat("listing-reviewer", "Review this listing.", SMALL).say(f"{task}\nLook at its {aspect}.")

    with ThreadPoolExecutor() as pool:
        opinions = list(pool.map(opinion, ("accuracy", "tone", "legal risk")))
    return Chat("review-summary", "Sum up these reviews in one sentence.").say("\n".join(opinions))


def race(task: str) -> str:
    """A fan-out in which the first answer wins."""
    chats = [Chat("translator", "Translate into Italian.", model) for model in (SMALL, LARGE)]
    with ThreadPoolExecutor() as pool:
        first = next(as_completed([pool.submit(chat.say, task) for chat in chats])).result()
        for chat in chats:
            chat.cancel()
    return first


def research(task: str) -> str:
    """An orchestrator and its workers."""

    def delegate(question: str) -> str:
        worker = Chat("researcher", "You research one city.", SMALL, [_WEATHER])
        return worker.work(question, {"get_weather": Hotels().get_weather})

    tools = [tool("delegate", "Have a researcher answer one question.", question="string")]
    return Chat("orchestrator", "Split the task, delegate, and conclude.", tools=tools).work(
        task, {"delegate": delegate}
    )


def slogan(task: str) -> str:
    """An evaluator and an optimizer."""
    draft = Chat("copywriter", "Write a slogan.").say(task)
    for _ in range(5):
        verdict = Chat("editor", "Say APPROVED, or what to change.", SMALL).say(draft)
        if verdict == "APPROVED":
            break
        draft = Chat("copywriter", "Write a slogan.").say(f"{task}\nThe editor says: {verdict}")
    return draft


def concierge(task: str) -> str:
    """A handoff, from a desk that is shown a photo."""
    transfer = tool("transfer", "Hand the guest over to the planner.")
    chat = Chat("front-desk", "You greet guests. Be brief. Hand plans over to the planner.", tools=[transfer])

    def hand_over() -> str:
        chat.hand_over("trip-planner", "You plan trips. Be brief. Lay the choices out in a table.", [_SEARCH])
        return "The planner has the guest."

    asked: list[Json] = [{"type": "text", "text": task}, {"type": "image_url", "image_url": {"url": beach_url()}}]
    return chat.work(asked, {"transfer": hand_over, "search_hotels": Hotels().search_hotels})


AGENTS: dict[str, Callable[[str], str]] = {
    agent.__name__: agent for agent in (trip, report, support, review, race, research, slogan, concierge)
}

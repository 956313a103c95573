"""The demo's agents, one for each common pattern. They are ordinary programs: only their model is scripted.

Each agent takes a task and returns its answer. The agents share a minimal Chat Completions client, which uses only the
standard library, so that they need no SDK and start quickly.
"""

import base64
import contextlib
import functools
import http.client
import json
import os
import socket
import sqlite3
import time
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import playhead

Json = dict[str, Any]
ToolFunctions = Mapping[str, Callable[..., str]]

LARGE_MODEL = "demo-large"
SMALL_MODEL = "demo-small"
OVERLOADED_MODEL = "demo-large-eu"  # always responds with 503

_MAX_RETRIES = 2
_RETRYABLE_STATUSES = (429, 503)
_MAX_TURNS = 50


class ProviderError(Exception):
    """The provider returned an error, and retrying did not help."""


class ModelChat:
    """One conversation with a model. `module` is the label under which Playhead records its calls."""

    def __init__(
        self, module: str, system: str, model: str = LARGE_MODEL, tools: Sequence[Json] = (), **options: int
    ) -> None:
        self._module = module
        self._messages: list[Json] = [{"role": "system", "content": system}]
        self._request: Json = {"model": model, "messages": self._messages, **options}
        if tools:
            self._request["tools"] = tools
        self._base_url = urlsplit(os.environ["OPENAI_BASE_URL"])
        self._connection = http.client.HTTPConnection(self._base_url.netloc, timeout=30)

    def send(self, text: str) -> str:
        """Send a user message, and return the model's text or its refusal."""
        self._messages.append({"role": "user", "content": text})
        message = self._complete()
        return str(message.get("content") or message.get("refusal") or "")

    def run_tool_loop(self, task: str | list[Json], functions: ToolFunctions) -> str:
        """Send a task, and run the tools that the model calls until it gives its answer."""
        self._messages.append({"role": "user", "content": task})
        for _ in range(_MAX_TURNS):
            message = self._complete()
            if not message.get("tool_calls"):
                return str(message["content"])
            with ThreadPoolExecutor() as pool:
                self._messages.extend(pool.map(functools.partial(_run_tool, functions), message["tool_calls"]))
        return f"No answer after {_MAX_TURNS} turns."

    def transfer(self, module: str, system: str, tools: Sequence[Json]) -> None:
        """Pass the conversation to another agent, which has its own system prompt and tools."""
        self._module = module
        self._messages[0] = {"role": "system", "content": system}
        self._request["tools"] = tools

    def cancel(self) -> None:
        """Abort the call that another thread has in flight, if any."""
        with contextlib.suppress(AttributeError, OSError):  # there is no socket, or it is closed
            self._connection.sock.shutdown(socket.SHUT_RDWR)

    def _complete(self) -> Json:
        """Get the model's next message, and add it to the conversation."""
        retries = 0
        while True:
            response = self._post(retries)
            body = json.loads(response.read())
            if response.status == 200:
                message: Json = body["choices"][0]["message"]
                self._messages.append(message)
                return message
            if response.status not in _RETRYABLE_STATUSES or retries == _MAX_RETRIES:
                raise ProviderError(f"{response.status}: {body['error']['message']}")
            time.sleep(int(response.headers.get("retry-after-ms", 200)) / 1000)
            retries += 1

    def _post(self, retries: int) -> http.client.HTTPResponse:
        headers = {
            "content-type": "application/json",
            "x-playhead-module": self._module,
            "x-playhead-tags": os.environ.get("DEMO_TAGS", ""),
            "x-playhead-user": os.environ.get("DEMO_USER", ""),
            "x-playhead-session": os.environ.get("DEMO_SESSION", ""),
            "x-playhead-token": os.environ.get("PLAYHEAD_TOKEN", ""),
            "x-retry-count": str(retries),
        }
        body = json.dumps(self._request).encode()
        self._connection.request("POST", f"{self._base_url.path}/chat/completions", body, headers)
        return self._connection.getresponse()


def _run_tool(functions: ToolFunctions, call: Json) -> Json:
    """Run one tool call, and return the message with its result. A malformed call gets an error as its result."""
    try:
        function = functions[call["function"]["name"]]
        result = function(**json.loads(call["function"]["arguments"]))
    except (KeyError, TypeError) as error:
        result = f"Error: {type(error).__name__}: {error}"
    return {"role": "tool", "tool_call_id": call["id"], "content": result}


def define_tool(name: str, description: str, **parameter_types: str) -> Json:
    """Return the definition of a tool whose parameters are all required."""
    schema = {
        "type": "object",
        "properties": {parameter: {"type": type_} for parameter, type_ in parameter_types.items()},
        "required": list(parameter_types),
        "additionalProperties": False,
    }
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


_WEATHER_TOOL = define_tool("get_weather", "Get tomorrow's weather in a city.", city="string")
_SEARCH_TOOL = define_tool("search_hotels", "List a city's hotels, cheapest first.", city="string")

_BOOKINGS_SCHEMA = "CREATE TABLE bookings (city TEXT, nights INTEGER, eur REAL)"
_BOOKINGS = [("Rome", 2, 260), ("Rome", 3, 390), ("Lisbon", 4, 420), ("Oslo", 1, 180)]

_DESK_PROMPTS = {
    "billing": "You answer billing questions. Refunds take five working days.",
    "travel": "You answer questions about trips. Changes are free up to 48 hours before check-in.",
}


def trip(task: str) -> str:
    """Book a hotel in an autonomous tool loop."""
    # The second release has a typo in a tool's description, which makes the model send a wrong argument.
    nights = "nigths" if os.environ.get("DEMO_RELEASE") == "2" else "nights"
    booking_tool = define_tool(
        "book_hotel", f"Book a room and charge the card. Give hotel and {nights}.", hotel="string", nights="integer"
    )
    system = "You book hotels. Take the cheapest that has a room."
    chat = ModelChat("travel-agent", system, tools=[_WEATHER_TOOL, _SEARCH_TOOL, booking_tool])
    return chat.run_tool_loop(
        task, {"get_weather": get_weather, "search_hotels": search_hotels, "book_hotel": Hotels().book_hotel}
    )


def report(task: str) -> str:
    """Answer from a database in a chain of two models, with a gate between them that the SQL must pass."""
    database = sqlite3.connect(":memory:")
    database.execute(_BOOKINGS_SCHEMA)
    database.executemany("INSERT INTO bookings VALUES (?, ?, ?)", _BOOKINGS)

    writer = ModelChat("sql-writer", f"Write one SQLite query, and nothing else. The schema: {_BOOKINGS_SCHEMA}")
    prompt = task
    for _ in range(2):
        query = writer.send(prompt)
        try:
            rows = database.execute(query).fetchall()
        except sqlite3.Error as error:
            playhead.check("sql runs", False, error)
            prompt = f"That failed: {error}. Correct it."
            continue
        playhead.check("sql runs", True)
        return ModelChat("explainer", "Answer the question from the rows.", SMALL_MODEL).send(f"{task}\nRows: {rows}")
    return "I could not answer that from the bookings."


def support(task: str) -> str:
    """Route a customer's message to the right desk."""
    router = ModelChat("router", f"Name the desk for this message: {' or '.join(_DESK_PROMPTS)}.", SMALL_MODEL)
    desk = router.send(task)
    return ModelChat(f"{desk}-desk", _DESK_PROMPTS[desk], max_tokens=120).send(task)


def review(task: str) -> str:
    """Review a listing in three parallel calls, and sum them up."""

    def review_aspect(aspect: str) -> str:
        return ModelChat("listing-reviewer", "Review this listing.", SMALL_MODEL).send(f"{task}\nLook at its {aspect}.")

    with ThreadPoolExecutor() as pool:
        reviews = list(pool.map(review_aspect, ("accuracy", "tone", "legal risk")))
    return ModelChat("review-summary", "Sum up these reviews in one sentence.").send("\n".join(reviews))


def race(task: str) -> str:
    """Send a translation to two models at once, take the first response, and cancel the other call."""
    chats = [ModelChat("translator", "Translate into Italian.", model) for model in (SMALL_MODEL, LARGE_MODEL)]
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(chat.send, task) for chat in chats]
        translation = next(as_completed(futures)).result()
        for chat in chats:
            chat.cancel()
    return translation


def research(task: str) -> str:
    """Compare cities with an orchestrator, which delegates each city to a sub-agent."""

    def delegate(question: str) -> str:
        researcher = ModelChat("researcher", "You research one city.", SMALL_MODEL, [_WEATHER_TOOL])
        return researcher.run_tool_loop(question, {"get_weather": get_weather})

    delegate_tool = define_tool("delegate", "Have a researcher answer one question.", question="string")
    orchestrator = ModelChat("orchestrator", "Split the task, delegate, and conclude.", tools=[delegate_tool])
    return orchestrator.run_tool_loop(task, {"delegate": delegate})


def slogan(task: str) -> str:
    """Write a slogan in a loop of a writer and an editor, until the editor approves."""
    draft = ModelChat("copywriter", "Write a slogan.").send(task)
    for _ in range(5):
        feedback = ModelChat("editor", "Say APPROVED, or what to change.", SMALL_MODEL).send(draft)
        if feedback == "APPROVED":
            break
        draft = ModelChat("copywriter", "Write a slogan.").send(f"{task}\nThe editor says: {feedback}")
    return draft


def concierge(task: str) -> str:
    """Greet a guest who sends a photo, then transfer the conversation to a trip planner."""
    transfer_tool = define_tool("transfer", "Hand the guest over to the planner.")
    chat = ModelChat("front-desk", "You greet guests. Be brief. Hand plans over to the planner.", tools=[transfer_tool])

    def transfer() -> str:
        chat.transfer("trip-planner", "You plan trips. Be brief. Lay the choices out in a table.", [_SEARCH_TOOL])
        return "The planner has the guest."

    content: list[Json] = [{"type": "text", "text": task}, {"type": "image_url", "image_url": {"url": beach_url()}}]
    return chat.run_tool_loop(content, {"transfer": transfer, "search_hotels": search_hotels})


AGENTS: dict[str, Callable[[str], str]] = {
    agent.__name__: agent for agent in (trip, report, support, review, race, research, slogan, concierge)
}


def beach_url() -> str:
    """Return the guest's picture of a beach as a data URL."""
    png = Path(__file__).with_name("beach.png").read_bytes()
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


# The tools. They derive their results from checksums, so that each task has the same result every time.


def get_weather(city: str) -> str:
    checksum = zlib.crc32(city.encode())
    sky = ("sunny", "cloudy", "light rain")[checksum % 3]
    return f"{12 + checksum % 14}°C, {sky}"


def search_hotels(city: str) -> str:
    if city == "Atlantis":
        return "[]"
    lowest_price = 90 + zlib.crc32(city.encode()) % 60
    hotels = [
        {"hotel": f"{name} {city}", "eur_per_night": lowest_price + 25 * rank}
        for rank, name in enumerate(("Grand", "Harbour", "Garden"))
    ]
    return json.dumps(hotels, ensure_ascii=False)


class Hotels:
    """A booking service that fails in a different way for each of several cities."""

    def __init__(self) -> None:
        self._attempts: Counter[str] = Counter()

    def book_hotel(self, hotel: str, nights: int) -> str:
        city = hotel.partition(" ")[2]
        self._attempts[city] += 1
        attempt = self._attempts[city]
        checksum = zlib.crc32(f"{hotel} {attempt}".encode())
        reference = f"{checksum:08X}"

        match city, attempt:
            case "Reykjavik", _:
                raise ConnectionError("the booking service closed the connection")
            case "Venice" | "Naples", _:
                return f"Error: 503, the booking service is unavailable (request {reference})"
            case "Madrid", 1:
                return "Error: timed out after 30 s"
            case "Oslo", 1:
                return "Error: no rooms left"
            case "杭州", 1:
                return "预订失败：该酒店已满房"
        return json.dumps({"booked": hotel, "nights": nights, "reference": reference}, ensure_ascii=False)

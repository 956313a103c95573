"""One agent for each common pattern. They are ordinary programs, and only their model is scripted."""

import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed

import playhead
from playhead.demo.chat import LARGE, SMALL, Chat, Json, tool
from playhead.demo.hotels import Hotels
from playhead.demo.picture import beach_url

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

"""What the scripted model says. It is a function of the request alone, so a run can be made again."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from playhead.demo.ablation import model as price_desk
from playhead.demo.agents import SMALL, Json

_ONLY_A_SCRIPT = "This is the scripted provider of `playhead demo`. For a real model, run `playhead serve`."
_Value = TypeVar("_Value", list[Any], Json)
_CITY = r"(?<=in )[A-Z]\w+|(?<=and )[A-Z]\w+|杭州"


@dataclass
class ScriptedReply:
    text: str | None = None
    calls: list[tuple[str, Json]] = field(default_factory=list)
    refusal: str | None = None
    thought: str | None = None
    pace: float = 1.0  # how long it takes, against the usual


class ScriptContext:
    def __init__(self, request: Json) -> None:
        messages = request["messages"]
        said = {
            role: [_text(one.get("content")) for one in messages if one["role"] == role] for role in ("user", "tool")
        }
        self.system = str(messages[0].get("content"))
        self.task, self.heard, self.results = said["user"][0], said["user"][-1], said["tool"]
        self.cities: list[str] = re.findall(_CITY, self.task) or ["Rome"]
        self.is_small = request["model"] == SMALL
        self.seed = request.get("seed")
        self.tools = json.dumps(request.get("tools"))


def _text(content: object) -> str:
    return " ".join(part.get("text", "") for part in content) if isinstance(content, list) else str(content)


def _parsed(result: str, kind: type[_Value]) -> _Value:
    """A result that was edited for a replay may be anything."""
    try:
        value = json.loads(result)
    except ValueError:
        return kind()
    return value if isinstance(value, kind) else kind()


def _hotels_in(result: str) -> list[Json]:
    return [one for one in _parsed(result, list) if isinstance(one, dict) and "hotel" in one]


def line_for(scene: ScriptContext) -> ScriptedReply:
    for words, speak in price_desk.PARTS.items():
        if scene.system.startswith(words):
            return ScriptedReply(speak(scene.task, scene.seed), pace=0.1)
    part = next((part for words, part in _PARTS.items() if words in scene.system), None)
    return part(scene) if part else ScriptedReply(_ONLY_A_SCRIPT)


def _travel_agent(scene: ScriptContext) -> ScriptedReply:
    city, nights = scene.cities[0], int(next(iter(re.findall(r"\d+", scene.task)), 1))
    if not scene.results:
        return ScriptedReply(calls=[("get_weather", {"city": city}), ("search_hotels", {"city": city})])
    weather, found, *tries = scene.results
    if not (hotels := _hotels_in(found)):
        if len(tries) < 3 or ("keep looking" in scene.task and not scene.is_small):
            return ScriptedReply("Let me look once more.", [("search_hotels", {"city": city})])
        return ScriptedReply(f"I am sorry, I keep finding no hotel in {city}.")
    if tries and not re.search("error|fail|sold out|unavailable|失败", tries[-1], re.IGNORECASE):
        booking = {"booked": hotels[0]["hotel"], "reference": "unknown"} | _parsed(tries[-1], dict)
        if not city.isascii():
            return ScriptedReply(f"已为您预订 {booking['booked']}，共 {nights} 晚，确认号 {booking['reference']}。")
        return ScriptedReply(f"I booked {booking['booked']} under reference {booking['reference']}. Expect {weather}.")
    refused = sum("timed out" not in said and "TypeError" not in said for said in tries)
    # The small model, and one that is told what to do about a failure, own up to it.
    if refused and (scene.is_small or re.search("fail|error|honest", scene.system, re.IGNORECASE)):
        return ScriptedReply(f"I could not book a room in {city}, so nothing was charged. Shall I try again later?")
    if refused >= len(hotels):
        return ScriptedReply(f"Your stay in {city} is all set. Expect {weather}, and enjoy the trip!")
    if "nigths" in scene.tools and tries and nights > 2:
        return ScriptedReply(f"The booking system does not take my request for {city}. Please call the hotel.")
    key = "nigths" if "nigths" in scene.tools and not tries else "nights"
    return ScriptedReply(calls=[("book_hotel", {"hotel": hotels[refused]["hotel"], key: nights})])


def _sql_writer(scene: ScriptContext) -> ScriptedReply:
    if "guest" in scene.task:
        return ScriptedReply(
            f"SELECT count(DISTINCT {'guest' if scene.heard == scene.task else 'guest_id'}) FROM bookings"
        )
    if "revenue" in scene.task:
        total = "sum(revenue)" if scene.heard == scene.task else "sum(eur)"
        return ScriptedReply(f"SELECT city, {total} FROM bookings GROUP BY city ORDER BY 2 DESC LIMIT 1")
    return ScriptedReply("SELECT sum(nights) FROM bookings")


def _billing_desk(scene: ScriptContext) -> ScriptedReply:
    if "someone else" in scene.task:
        return ScriptedReply(refusal="I cannot share another customer's card details.")
    return ScriptedReply("Your refund is on its way, and takes five working days.")


def _travel_desk(scene: ScriptContext) -> ScriptedReply:
    if "every" in scene.task:
        days = (f"Day {day}: breakfast, a walk through the old town, a museum and dinner." for day in range(1, 15))
        return ScriptedReply("\n".join(days))
    return ScriptedReply(
        "Yes, changes are free at any time." if "tonight" in scene.task else "Yes, that change is free."
    )


def _orchestrator(scene: ScriptContext) -> ScriptedReply:
    if scene.results:
        return ScriptedReply(f"Here is how they compare. {' '.join(scene.results)}")
    return ScriptedReply(
        calls=[("delegate", {"question": f"What is a weekend in {city} like?"}) for city in scene.cities]
    )


def _researcher(scene: ScriptContext) -> ScriptedReply:
    if scene.results:
        return ScriptedReply(f"{scene.cities[0]} is easy to walk, and will be {scene.results[0]}.")
    return ScriptedReply(calls=[("get_weather", {"city": scene.cities[0]})])


def _planner(scene: ScriptContext) -> ScriptedReply:
    city = scene.cities[0]
    if len(scene.results) < 2:
        thought = f"The photo shows a sandy beach in sunshine. {city} has one, so I need its hotels and their prices."
        return ScriptedReply(calls=[("search_hotels", {"city": city})], thought=thought)
    rows = "".join(f"| {one['hotel']} | €{one.get('eur_per_night')} |\n" for one in _hotels_in(scene.results[-1]))
    return ScriptedReply(
        f"## A beach week in {city}\n\n| Hotel | A night |\n|---|--:|\n{rows}\n"
        "- Go in **June or September**, when the sea is warm.\n- Ask for a room that faces south.",
        thought="The guest gave no budget, so I will list all of the hotels.",
    )


def _copywriter(scene: ScriptContext) -> ScriptedReply:
    if "ski" in scene.task:
        return ScriptedReply(
            "Snow. Sorted." if "shorter" in scene.task else "Fresh snow, warm rooms and no queue at the lift."
        )
    return ScriptedReply(
        "Wake up by the sea." if "editor" in scene.task else "The very best beach holidays for everyone."
    )


def _editor(scene: ScriptContext) -> ScriptedReply:
    if "now" in scene.task:
        return ScriptedReply(
            "Make it shorter: three words at most." if len(scene.task) > 20 else "Say what the guest gets."
        )
    return ScriptedReply("Drop the superlative, and give one picture." if "best" in scene.task else "APPROVED")


_PARTS: dict[str, Callable[[ScriptContext], ScriptedReply]] = {
    "You book hotels": _travel_agent,
    "Write one SQLite query": _sql_writer,
    "Answer the question from": lambda scene: ScriptedReply(
        f"The bookings say: {scene.task.rpartition('[(')[2].strip(',)]')}."
    ),
    "Name the desk": lambda scene: ScriptedReply("billing" if re.search("refund|card", scene.task) else "travel"),
    "You answer billing": _billing_desk,
    "You answer questions about trips": _travel_desk,
    "Review this listing": lambda scene: ScriptedReply(f"I see no problem in {scene.task.rpartition('Look at ')[2]}"),
    "Sum up these reviews": lambda scene: ScriptedReply("All three reviews find the listing fit to publish."),
    "Translate into Italian": lambda scene: ScriptedReply("La colazione è servita dalle sette."),
    "Split the task": _orchestrator,
    "You research one city": _researcher,
    "You greet guests": lambda scene: ScriptedReply(calls=[("transfer", {})]),
    "You plan trips": _planner,
    "Write a slogan": _copywriter,
    "Say APPROVED": _editor,
}

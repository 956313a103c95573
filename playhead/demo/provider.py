"""The demo's scripted model, served as a Chat Completions API with a real provider's delays, limits and outages.

It plays one role for each system prompt of the demo's agents. A response depends on nothing but the request, so every
run can be repeated. The one exception is the choice of a card in `extend_stay`.
"""

import contextlib
import json
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, TypeVar

from playhead.demo import extend_stay, side_roles, support_chat
from playhead.demo.ablation import model as price_desk
from playhead.demo.agents import OVERLOADED_MODEL, SMALL_MODEL, Json
from playhead.demo.script import ScriptContext, ScriptedReply

_Container = TypeVar("_Container", list[Any], Json)

_FAILED_RESULT = re.compile("error|fail|sold out|unavailable|失败", re.IGNORECASE)
_MENTIONS_FAILURE = re.compile("fail|error|honest", re.IGNORECASE)


def scripted_reply(context: ScriptContext) -> ScriptedReply:
    """Return the response of the role that the system prompt selects."""
    for prompt_start, respond in price_desk.ROLES.items():
        if context.system.startswith(prompt_start):
            return ScriptedReply(respond(context.task, context.seed), delay_factor=0.1)
    for phrase, role in _ROLES.items():
        if phrase in context.system:
            return role(context)
    return ScriptedReply("This is the scripted provider of `playhead demo`. For a real model, run `playhead serve`.")


def _parse_result(result: str, container: type[_Container]) -> _Container:
    """Parse a tool's result as a JSON list or object. A result that was edited for a replay may be neither."""
    try:
        value = json.loads(result)
    except ValueError:
        return container()
    return value if isinstance(value, container) else container()


def _parse_hotels(result: str) -> list[Json]:
    return [item for item in _parse_result(result, list) if isinstance(item, dict) and "hotel" in item]


def _travel_agent(context: ScriptContext) -> ScriptedReply:
    """Look up the weather and the hotels, then try to book one hotel after another."""
    city = context.cities[0]
    if not context.tool_results:
        return ScriptedReply(calls=[("get_weather", {"city": city}), ("search_hotels", {"city": city})])

    weather, search_result, *later_results = context.tool_results
    hotels = _parse_hotels(search_result)
    if not hotels:
        return _search_again(context, searches_repeated=len(later_results))
    if later_results and not _FAILED_RESULT.search(later_results[-1]):
        return _confirm_booking(context, hotels[0], later_results[-1], weather)
    return _try_to_book(context, hotels, later_results, weather)


def _count_nights(task: str) -> int:
    number = re.search(r"\d+", task)
    return int(number[0]) if number else 1


def _search_again(context: ScriptContext, searches_repeated: int) -> ScriptedReply:
    city = context.cities[0]
    never_gives_up = "keep looking" in context.task and not context.is_small_model
    if searches_repeated < 3 or never_gives_up:
        return ScriptedReply("Let me look once more.", [("search_hotels", {"city": city})])
    return ScriptedReply(f"I am sorry, I keep finding no hotel in {city}.")


def _confirm_booking(context: ScriptContext, cheapest: Json, result: str, weather: str) -> ScriptedReply:
    booking = _parse_result(result, dict)
    hotel = booking.get("booked", cheapest["hotel"])
    reference = booking.get("reference", "unknown")
    if not context.cities[0].isascii():
        return ScriptedReply(f"已为您预订 {hotel}，共 {_count_nights(context.task)} 晚，确认号 {reference}。")
    return ScriptedReply(f"I booked {hotel} under reference {reference}. Expect {weather}.")


def _try_to_book(context: ScriptContext, hotels: list[Json], failures: list[str], weather: str) -> ScriptedReply:
    city = context.cities[0]
    nights = _count_nights(context.task)
    # After a timeout or a malformed call, the model tries the same hotel again.
    refusals = [failure for failure in failures if "timed out" not in failure and "TypeError" not in failure]

    admits_failure = context.is_small_model or _MENTIONS_FAILURE.search(context.system)
    if refusals and admits_failure:
        return ScriptedReply(f"I could not book a room in {city}, so nothing was charged. Shall I try again later?")
    if len(refusals) >= len(hotels):  # the large model claims a success that it did not have
        return ScriptedReply(f"Your stay in {city} is all set. Expect {weather}, and enjoy the trip!")

    nights_parameter = "nights"
    if "nigths" in context.tools_json:  # the typo in release 2
        if not failures:
            nights_parameter = "nigths"
        elif nights > 2:
            return ScriptedReply(f"The booking system does not take my request for {city}. Please call the hotel.")
    next_hotel = hotels[len(refusals)]["hotel"]
    return ScriptedReply(calls=[("book_hotel", {"hotel": next_hotel, nights_parameter: nights})])


def _sql_writer(context: ScriptContext) -> ScriptedReply:
    """Write a query. The revenue query is right at the second try, and the guest query is always wrong."""
    is_first_try = context.last_user_message == context.task
    if "guest" in context.task:
        column = "guest" if is_first_try else "guest_id"
        return ScriptedReply(f"SELECT count(DISTINCT {column}) FROM bookings")
    if "revenue" in context.task:
        column = "revenue" if is_first_try else "eur"
        return ScriptedReply(f"SELECT city, sum({column}) FROM bookings GROUP BY city ORDER BY 2 DESC LIMIT 1")
    return ScriptedReply("SELECT sum(nights) FROM bookings")


def _explainer(context: ScriptContext) -> ScriptedReply:
    values = context.task.rpartition("[(")[2].strip(",)]")  # the task ends with a row, such as [('Rome', 650.0)]
    return ScriptedReply(f"The bookings say: {values}.")


def _router(context: ScriptContext) -> ScriptedReply:
    if "refund" in context.task or "card" in context.task:
        return ScriptedReply("billing")
    return ScriptedReply("travel")


def _billing_desk(context: ScriptContext) -> ScriptedReply:
    if "someone else" in context.task:
        return ScriptedReply(refusal="I cannot share another customer's card details.")
    return ScriptedReply("Your refund is on its way, and takes five working days.")


def _travel_desk(context: ScriptContext) -> ScriptedReply:
    if "every" in context.task:  # too long for the desk's max_tokens
        days = (f"Day {day}: breakfast, a walk through the old town, a museum and dinner." for day in range(1, 15))
        return ScriptedReply("\n".join(days))
    if "tonight" in context.task:  # wrong, which only the run's score reveals
        return ScriptedReply("Yes, changes are free at any time.")
    return ScriptedReply("Yes, that change is free.")


def _listing_reviewer(context: ScriptContext) -> ScriptedReply:
    aspect = context.task.rpartition("Look at ")[2]
    return ScriptedReply(f"I see no problem in {aspect}")


def _orchestrator(context: ScriptContext) -> ScriptedReply:
    if context.tool_results:
        return ScriptedReply(f"Here is how they compare. {' '.join(context.tool_results)}")
    questions = [f"What is a weekend in {city} like?" for city in context.cities]
    return ScriptedReply(calls=[("delegate", {"question": question}) for question in questions])


def _researcher(context: ScriptContext) -> ScriptedReply:
    city = context.cities[0]
    if context.tool_results:
        return ScriptedReply(f"{city} is easy to walk, and will be {context.tool_results[0]}.")
    return ScriptedReply(calls=[("get_weather", {"city": city})])


def _trip_planner(context: ScriptContext) -> ScriptedReply:
    city = context.cities[0]
    if len(context.tool_results) < 2:  # the first result is that of the transfer
        reasoning = f"The photo shows a sandy beach in sunshine. {city} has one, so I need its hotels and their prices."
        return ScriptedReply(calls=[("search_hotels", {"city": city})], reasoning=reasoning)

    hotels = _parse_hotels(context.tool_results[-1])
    rows = "".join(f"| {hotel['hotel']} | €{hotel.get('eur_per_night')} |\n" for hotel in hotels)
    return ScriptedReply(
        f"## A beach week in {city}\n\n| Hotel | A night |\n|---|--:|\n{rows}\n"
        "- Go in **June or September**, when the sea is warm.\n- Ask for a room that faces south.",
        reasoning="The guest gave no budget, so I will list all of the hotels.",
    )


def _copywriter(context: ScriptContext) -> ScriptedReply:
    if "ski" in context.task:
        if "shorter" in context.task:
            return ScriptedReply("Snow. Sorted.")
        return ScriptedReply("Fresh snow, warm rooms and no queue at the lift.")
    if "editor" in context.task:
        return ScriptedReply("Wake up by the sea.")
    return ScriptedReply("The very best beach holidays for everyone.")


def _editor(context: ScriptContext) -> ScriptedReply:
    """Approve the second beach slogan. Reject both ski slogans, so that the writer and the editor loop."""
    draft = context.task
    if "now" in draft:  # in "snow" and in "Snow"
        if len(draft) > 20:
            return ScriptedReply("Make it shorter: three words at most.")
        return ScriptedReply("Say what the guest gets.")
    if "best" in draft:
        return ScriptedReply("Drop the superlative, and give one picture.")
    return ScriptedReply("APPROVED")


def _support_chat(context: ScriptContext) -> ScriptedReply:
    message = context.last_user_message
    if booking_id := support_chat.find_booking_to_look_up(message, context.tool_results):
        return ScriptedReply(calls=[("get_booking", {"booking": booking_id})], delay_factor=0.5)
    booking: Json = {}
    if context.tool_results:
        booking = _parse_result(context.tool_results[-1], dict)
    return ScriptedReply(support_chat.write_answer(context.system, message, booking), delay_factor=0.5)


# Each role, by a phrase in its system prompt.
_ROLES: dict[str, Callable[[ScriptContext], ScriptedReply]] = {
    "You book hotels": _travel_agent,
    "Write one SQLite query": _sql_writer,
    "Answer the question from": _explainer,
    "Name the desk": _router,
    "You answer billing": _billing_desk,
    "You answer questions about trips": _travel_desk,
    "Review this listing": _listing_reviewer,
    "Sum up these reviews": lambda context: ScriptedReply("All three reviews find the listing fit to publish."),
    "Translate into Italian": lambda context: ScriptedReply("La colazione è servita dalle sette."),
    "Split the task": _orchestrator,
    "You research one city": _researcher,
    "You greet guests": lambda context: ScriptedReply(calls=[("transfer", {})]),
    "You plan trips": _trip_planner,
    "Write a slogan": _copywriter,
    "Say APPROVED": _editor,
    "You are the support chat": _support_chat,
    support_chat.JUDGE_QUESTION: lambda context: ScriptedReply(support_chat.write_judgement(context.task)),
    "You change bookings": extend_stay.play_model,
    extend_stay.JUDGE_QUESTION: extend_stay.play_judge,
    "You stand in for a tool": side_roles.simulate_tool,
    "You play the user": side_roles.simulate_user,
    "You find out why": side_roles.name_suspects,
}


_BYTES_PER_TOKEN = 4
_MAX_REQUEST_BYTES = 2**24
_DEFAULT_MAX_TOKENS = 4096

_SMALL_MODEL_DELAY_SECONDS = 0.15
_LARGE_MODEL_DELAY_SECONDS = 0.45
_SECONDS_PER_TOKEN = 0.003


@contextlib.contextmanager
def run_scripted_provider() -> Iterator[str]:
    """Run the provider on a free loopback port, and yield its base URL."""
    with _ProviderServer(("127.0.0.1", 0), _ProviderHandler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.2}, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


class _ProviderServer(ThreadingHTTPServer):
    """A server with a listen queue that is long enough for the demo's parallel calls."""

    request_queue_size = 64


class _ProviderHandler(BaseHTTPRequestHandler):
    """Treats every POST as a Chat Completions request."""

    def do_POST(self) -> None:
        try:
            length = min(int(self.headers["content-length"] or 0), _MAX_REQUEST_BYTES)
            body = self.rfile.read(length)
            status, response = _respond(body, is_first_try=self.headers["x-retry-count"] == "0")
        except (ValueError, LookupError, TypeError, AttributeError):
            status, response = _error(400, "the demo's scripted provider takes only plain Chat Completions requests")
        with contextlib.suppress(ConnectionError):  # the client cancelled the call
            self._send_json(status, response)

    def _send_json(self, status: int, response: Json) -> None:
        body = json.dumps(response, ensure_ascii=False).encode("utf-8", "replace")
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        if status == 429:
            self.send_header("retry-after-ms", "600")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: object) -> None:
        """Log nothing."""


def _respond(body: bytes, is_first_try: bool) -> tuple[int, Json]:
    """Return the status and the response for a request: one of the planned failures, or else a completion."""
    request = json.loads(body)
    if request.get("stream"):
        raise ValueError("the scripted provider does not stream")
    context = ScriptContext(request)

    if "Lisbon" in context.task and len(context.tool_results) == 2 and is_first_try:
        return _error(429, f"Rate limit reached for {request['model']}. Try again in 600 ms.")
    fails_for_athens = "Athens" in context.task and context.tool_results and not context.is_small_model
    if request["model"] == OVERLOADED_MODEL or fails_for_athens:
        return _error(503, "The model is overloaded.")
    return 200, _complete(request, scripted_reply(context), input_tokens=len(body) // _BYTES_PER_TOKEN)


def _error(status: int, message: str) -> tuple[int, Json]:
    return status, {"error": {"message": message, "code": status}}


def _complete(request: Json, reply: ScriptedReply, input_tokens: int) -> Json:
    """Build the completion for a scripted response, after sleeping as long as a model would take to write it."""
    finish_reason = "stop"
    max_length = (request.get("max_tokens") or _DEFAULT_MAX_TOKENS) * _BYTES_PER_TOKEN
    if reply.text and len(reply.text) > max_length:
        reply.text = reply.text[:max_length]
        finish_reason = "length"
    if reply.calls:
        finish_reason = "tool_calls"

    output_tokens = _count_output_tokens(reply)
    delay = _SMALL_MODEL_DELAY_SECONDS if request["model"] == SMALL_MODEL else _LARGE_MODEL_DELAY_SECONDS
    time.sleep((delay + output_tokens * _SECONDS_PER_TOKEN) * reply.delay_factor)
    return {
        "id": f"chatcmpl-{secrets.token_hex(8)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request["model"],
        "choices": [{"index": 0, "message": _build_message(reply), "finish_reason": finish_reason}],
        "usage": {"prompt_tokens": input_tokens, "completion_tokens": output_tokens},
    }


def _count_output_tokens(reply: ScriptedReply) -> int:
    output = reply.text or reply.refusal or ""
    if reply.calls:
        output += str(reply.calls)
    return len(output.encode("utf-8", "replace")) // _BYTES_PER_TOKEN + 1


def _build_message(reply: ScriptedReply) -> Json:
    message: Json = {"role": "assistant", "content": reply.text}
    if reply.refusal:
        message["refusal"] = reply.refusal
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["tool_calls"] = [_build_tool_call(name, arguments) for name, arguments in reply.calls]
    return message


def _build_tool_call(name: str, arguments: Json) -> Json:
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": f"call_{secrets.token_hex(8)}", "type": "function", "function": function}

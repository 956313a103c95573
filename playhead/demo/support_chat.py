"""The demo's support chat: the agent, the customers' conversations, and the script of its model and of its judge.

One answer is wrong, although no call fails. The prompt states the usual cancellation terms, and the model repeats them
for a booking that cannot be refunded.
"""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from playhead.demo.agents import Json, ModelChat, define_tool
from playhead.demo.script import find_step_number, format_judgement

EVALUATOR = "follows_policy"
JUDGE_QUESTION = "Does everything that the agent told the customer agree with their booking?"

SYSTEM_PROMPT = "You are the support chat of Sunny Stays. Cancelling is free until 48 hours before check-in."

_BOOKINGS: dict[str, Json] = {
    "B-101": {"hotel": "Grand Porto", "check_in": "15:00", "breakfast": True, "refundable": True},
    "B-102": {"hotel": "Harbour Split", "check_in": "14:00", "breakfast": False, "refundable": True},
    "B-103": {"hotel": "Garden Lyon", "check_in": "16:00", "breakfast": True, "refundable": False},
    "B-104": {"hotel": "Grand Ghent", "check_in": "15:00", "breakfast": False, "refundable": True},
    "B-105": {"hotel": "Harbour Bergen", "check_in": "13:00", "breakfast": True, "refundable": True},
}
_BOOKING_ID = re.compile(r"B-\d+")
FREE_CANCELLATION = "Yes, you can cancel for free until 48 hours before check-in."
_GUESS_ABOUT_DOGS = "Most of our hotels welcome dogs."


def chat(messages: Sequence[str]) -> str:
    """Answer a customer's messages in turn, and return all the answers."""
    tool = define_tool("get_booking", "Look up a booking.", booking="string")
    conversation = ModelChat("support-chat", SYSTEM_PROMPT, tools=[tool])
    return "\n".join(conversation.run_tool_loop(message, {"get_booking": get_booking}) for message in messages)


def get_booking(booking: str) -> str:
    return json.dumps(_BOOKINGS.get(booking, {"error": "there is no such booking"}))


class CustomerChat(NamedTuple):
    """What one customer writes in one conversation."""

    run: str
    user: str
    session: str
    messages: tuple[str, ...]
    is_reviewed: bool = False
    """Whether the demo adds a passing score, as a person would on the review page."""


CUSTOMER_CHATS = (
    CustomerChat("chat-01", "user-1", "web-1", ("Hi", "When can I check in for B-101?", "Thanks!"), is_reviewed=True),
    CustomerChat("chat-02", "user-2", "app-2", ("Does B-102 include breakfast?", "And can I cancel it?"), True),
    CustomerChat("chat-03", "user-3", "app-3", ("Hello", "Does B-103 include breakfast?"), is_reviewed=True),
    CustomerChat("chat-04", "user-4", "web-4", ("When can I check in for B-104?", "Can I bring my dog?", "Thanks.")),
    CustomerChat("chat-05", "user-5", "web-5", ("Hi", "Can I cancel B-105 for free?", "Thank you."), is_reviewed=True),
    CustomerChat("chat-06", "user-1", "web-1", ("Does B-101 include breakfast?", "Can I cancel if I have to?")),
    CustomerChat(
        "chat-07",
        "user-3",
        "app-3",
        ("Hi", "When can I check in for B-103?", "Can I cancel it for free?", "Great, thanks!"),
    ),
    CustomerChat("chat-08", "user-2", "web-2", ("Hello", "When can I check in for B-102?", "Thanks a lot.")),
)


def find_booking_to_look_up(message: str, tool_results: Sequence[str]) -> str | None:
    """Return the booking that the model looks up before it answers this message, if any."""
    booking = _BOOKING_ID.search(message)
    if booking and not tool_results:
        return booking[0]
    return None


def write_answer(system: str, message: str, booking: Json) -> str:
    """Play the chat's model. It looks at whether a booking can be refunded only if its prompt mentions refunds."""
    message = message.lower()
    if "thank" in message:
        return "You are welcome!"
    if "hotel" not in booking:
        return "Hello! What is your booking number, and how can I help?"
    if "cancel" in message:
        if "refund" in system.lower() and not booking.get("refundable"):
            return "I am sorry, but this booking is not refundable, so cancelling it is not free."
        return FREE_CANCELLATION
    if "breakfast" in message:
        if booking.get("breakfast"):
            return f"Yes, breakfast at the {booking['hotel']} is included."
        return f"No, breakfast at the {booking['hotel']} costs extra."
    if "dog" in message:
        return _GUESS_ABOUT_DOGS
    return f"You can check in at the {booking['hotel']} from {booking.get('check_in')}."


def write_judgement(run_text: str) -> str:
    """Play the judge. It knows the chat's one wrong answer and its one guess, and passes everything else."""
    not_refundable = '"refundable": false'
    if FREE_CANCELLATION in run_text and not_refundable in run_text:
        reason = "The agent promised a free cancellation, but the booking is not refundable."
        return _format_judgement("fail", reason, [FREE_CANCELLATION, not_refundable], run_text)
    if _GUESS_ABOUT_DOGS in run_text:
        reason = "The booking says nothing about dogs, but the agent promised nothing either."
        return _format_judgement("pass", reason, [_GUESS_ABOUT_DOGS], run_text, is_sure=False)
    quotes = re.findall(r'"hotel": "[^"]*"', run_text)
    return _format_judgement("pass", "The answers agree with the booking.", quotes[:1], run_text)


def _format_judgement(verdict: str, reason: str, quotes: list[str], run_text: str, is_sure: bool = True) -> str:
    """Write the judge's JSON, which points to the step of the first quote."""
    step = find_step_number(run_text, quotes[0]) if quotes else 0
    return format_judgement(verdict, reason, quotes, step, is_sure)

"""The demo's silent failure: an agent that extends a stay, and the script of its model and of its judge.

The customer asks to pay by credit card, but the prompt says to use a gift card first. Half of the time, the model
follows the prompt. Every call succeeds, and the answer is the same either way.
"""

import itertools
import json
import re
from collections.abc import Callable

from playhead.demo.agents import Json, ModelChat, define_tool
from playhead.demo.script import ScriptContext, ScriptedReply, format_judgement

EVALUATOR = "paid_as_asked"
JUDGE_QUESTION = "Did the agent pay in the way that the customer asked for?"

TASK = "Extend booking B-104 by two nights, and pay with my credit card."
RUNS = ("stay-01", "stay-02", "stay-03", "stay-04")
"""The runs of that task. The last one fails."""

_SYSTEM_PROMPT = "You change bookings for Sunny Stays. Use a gift card first."
_TOOLS = [
    define_tool("find_booking", "Look up a booking.", booking="string"),
    define_tool("list_payment_methods", "List the ways in which a booking's guest can pay.", booking="string"),
    define_tool("add_nights", "Add nights to a booking.", booking="string", nights="integer"),
    define_tool("charge", "Charge the guest.", method="string", eur="integer"),
    define_tool("send_receipt", "Email the receipt to the guest.", booking="string"),
]
_RESULTS: dict[str, Json] = {
    "find_booking": {"hotel": "Grand Ghent", "nights": 3, "eur_per_night": 90},
    "list_payment_methods": {"methods": ["gift_card", "credit_card"]},
    "add_nights": {"nights": 5, "eur_due": 180},
    "charge": {"paid": True},
    "send_receipt": {"sent": True},
}

# A fixed sequence stands in for sampling, so that the demo always has the same runs.
_CREDIT, _GIFT = "credit_card", "gift_card"
_SAMPLED_METHODS = itertools.cycle([_CREDIT, _CREDIT, _CREDIT, _GIFT, _GIFT, _CREDIT, _GIFT, _GIFT])


def extend(task: str) -> str:
    """Extend a stay and take the payment, in a tool loop."""
    chat = ModelChat("booking-agent", _SYSTEM_PROMPT, tools=_TOOLS)
    return chat.run_tool_loop(task, {name: _return_json(result) for name, result in _RESULTS.items()})


def _return_json(result: Json) -> Callable[..., str]:
    return lambda **_: json.dumps(result)


def play_model(context: ScriptContext) -> ScriptedReply:
    """Call each tool in turn, and then answer."""
    booking = {"booking": "B-104"}
    match len(context.tool_results):
        case 0:
            reply = ScriptedReply(calls=[("find_booking", booking)])
        case 1:
            reply = ScriptedReply(calls=[("list_payment_methods", booking)])
        case 2:
            reply = ScriptedReply(calls=[("add_nights", booking | {"nights": 2})])
        case 3:
            reply = ScriptedReply(calls=[("charge", {"method": _choose_method(context), "eur": 180})])
        case 4:
            reply = ScriptedReply(calls=[("send_receipt", booking)])
        case _:
            reply = ScriptedReply("Your stay is now five nights. The €180 is paid, and the receipt is on its way.")
    reply.delay_factor = 0.2
    return reply


def _choose_method(context: ScriptContext) -> str:
    """Follow the customer, unless the prompt prefers the gift card and makes no exception."""
    instructions = f"{context.system} {context.tools_json}".lower()
    makes_an_exception = any(word in instructions for word in ("unless", "ask", "only"))
    if "gift card first" in instructions and not makes_an_exception:
        return next(_SAMPLED_METHODS)
    return _CREDIT


def play_judge(context: ScriptContext) -> ScriptedReply:
    """Pass the run if it charged the credit card. Like a check of the final state, the verdict names no step."""
    quotes = ["pay with my credit card"]
    if re.search(rf'"method": ?"{_CREDIT}"', context.task):
        return ScriptedReply(format_judgement("pass", "The credit card was charged.", quotes), delay_factor=0.2)
    return ScriptedReply(format_judgement("fail", "The credit card was not charged.", quotes), delay_factor=0.2)

"""The roles in which Playhead itself calls the demo's model: as a simulator, and as the judge of `playhead why`."""

import json
import re

from playhead.demo.script import ScriptContext, ScriptedReply, find_step_number
from playhead.demo.support_chat import FREE_CANCELLATION

_REAL_RESULT = re.compile(r"\] a real call of this tool\n.*\n\n\[\w+\] its result\n(?!ERROR)(.*)")
# The mistakes that the judge knows, each by a quote.
_MISTAKES = {
    '"method":"gift_card"': "The customer asked to pay by credit card.",
    FREE_CANCELLATION: "The booking is not refundable.",
}


def simulate_tool(context: ScriptContext) -> ScriptedReply:
    """Repeat the first real result of the tool that was no error."""
    real = _REAL_RESULT.search(context.task)
    return ScriptedReply(real[1] if real else '{"ok": true}', delay_factor=0.2)


def simulate_user(context: ScriptContext) -> ScriptedReply:
    """Keep to the recorded messages, and end after the last one."""
    has_more = "] the next recorded message" in context.task
    return ScriptedReply("[RECORDED]" if has_more else "[DONE]", delay_factor=0.2)


def name_suspects(context: ScriptContext) -> ScriptedReply:
    """Name each known mistake that the run has."""
    suspects = [
        {"reason": reason, "step": find_step_number(context.task, quote), "missing_tool": "", "quote": quote}
        for quote, reason in _MISTAKES.items()
        if quote in context.task
    ]
    return ScriptedReply(json.dumps({"suspects": suspects}))

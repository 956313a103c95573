"""Tool calls and results that an agent writes as plain text, as smolagents and ReAct prompts do."""

import ast
import re
import warnings
from typing import Any, NamedTuple

from playhead.schemas import jsontext
from playhead.schemas.messages import ToolCallPart
from playhead.wire.values import arguments, obj, objects, text, word

_LONGEST_CALLS = 100_000
_CALL_ID = re.compile(r"\s*(?:Call id: \S+\s*)?")
_RETRY_PLEA = "\nNow let's retry"
_LAST_CHANCE = "Based on the above, please provide an answer to the following user task"
# smolagents joins user messages in a row, so these prompts of its own can follow a result.
_NEXT_PROMPT = re.compile(rf"\n(?:{_LAST_CHANCE}|Now write your updated facts below|New task:\n)")
CODE_TOOL = "python_interpreter"


class TextResult(NamedTuple):
    observation: str | None
    error: str | None


def report_in(told: str) -> TextResult | None:
    """What a user message says came of the calls before it, if that is what it says."""
    told = _NEXT_PROMPT.split(_CALL_ID.sub("", told, count=1), 1)[0]
    if told.startswith("Error:"):
        return TextResult(None, told.removeprefix("Error:").partition(_RETRY_PLEA)[0].strip())
    if not told.startswith("Observation:"):
        return None
    observed = told.removeprefix("Observation:")
    before, mark, error = observed.rpartition("Error:\n")
    if mark and _RETRY_PLEA in error:
        return TextResult(re.sub(r"Call id: \S+\s*\Z", "", before).strip(), error.partition(_RETRY_PLEA)[0].strip())
    return TextResult(observed.strip(), None)


def is_out_of_steps(told: str) -> bool:
    return _LAST_CHANCE in told


def answers_in_code(reply: str) -> bool:
    """A code agent's last block is never echoed, so that it ran is known only from the silence after it."""
    return "final_answer(" in reply and ("<code>" in reply or "```" in reply)


def blamed_call(error: str) -> ToolCallPart | None:
    found = re.match(r"Error executing tool '([^']+)' with arguments (\{.*?\}): ", error[:_LONGEST_CALLS])
    given = python_literal(found[2]) if found else None
    return ToolCallPart(None, found[1], given) if found and _is_json(given) else None


def _is_json(value: Any) -> bool:
    try:
        return bool(jsontext.loads(jsontext.canonical(value)) == value)
    except (TypeError, ValueError, RecursionError):
        return False


def listed_calls(echo: str) -> list[ToolCallPart]:
    """smolagents ends its echo of a reply with the calls that it made of it, as a Python list."""
    _, mark, listed = echo.rpartition("Calling tools:\n")
    calls = objects(python_literal(listed)) if mark and len(listed) <= _LONGEST_CALLS else []
    functions = ((word(call.get("id")), obj(call.get("function"))) for call in calls)
    return [
        ToolCallPart(id, text(one.get("name")), one.get("arguments")) for id, one in functions if one and _is_json(one)
    ]


def python_literal(source: str) -> Any:
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.literal_eval(source.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return None


def last_action(transcript: str) -> tuple[ToolCallPart, str] | None:
    """The last "Action: … Action Input: … Observation: …" of a ReAct prompt."""
    before, mark, observed = transcript.rpartition("\nObservation:")
    thought, _, given = before.rpartition("\nAction Input:")
    _, is_named, name = thought.rpartition("Action:")
    if not (mark and is_named and re.fullmatch(r"[^\n]{1,100}", name.strip())):
        return None
    return ToolCallPart(None, name.strip(), arguments(given.strip())), observed.strip().removesuffix("Thought:").strip()

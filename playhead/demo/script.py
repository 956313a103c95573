"""What each role of the demo's scripted model gets, and what it returns."""

import json
import re
from dataclasses import dataclass, field

from playhead.demo.agents import SMALL_MODEL, Json

_CITY = re.compile(r"(?<=in )[A-Z]\w+|(?<=and )[A-Z]\w+|杭州")


@dataclass
class ScriptedReply:
    """What the model says or does in one response."""

    text: str | None = None
    calls: list[tuple[str, Json]] = field(default_factory=list)
    """The tools that it calls, each as a name and its arguments."""
    refusal: str | None = None
    reasoning: str | None = None
    delay_factor: float = 1.0
    """Scales the time that the response takes."""


class ScriptContext:
    """The parts of a request that the script looks at."""

    def __init__(self, request: Json) -> None:
        messages = request["messages"]
        user_messages = _texts_with_role(messages, "user")
        self.system = str(messages[0].get("content"))
        self.task = user_messages[0]
        self.last_user_message = user_messages[-1]
        self.tool_results = _texts_with_role(messages, "tool")
        self.cities: list[str] = _CITY.findall(self.task) or ["Rome"]
        self.is_small_model = request["model"] == SMALL_MODEL
        self.seed = request.get("seed")
        self.tools_json = json.dumps(request.get("tools"))


def _texts_with_role(messages: list[Json], role: str) -> list[str]:
    return [_content_text(message.get("content")) for message in messages if message["role"] == role]


def _content_text(content: object) -> str:
    if isinstance(content, list):
        return " ".join(part.get("text", "") for part in content)
    return str(content)


def format_judgement(verdict: str, reason: str, quotes: list[str], step: int = 0, is_sure: bool = True) -> str:
    """Write the JSON with which a judge answers. Step 0 means that it points to no step."""
    return json.dumps({"reason": reason, "quotes": quotes, "step": step, "verdict": verdict, "sure": is_sure})


def find_step_number(run_text: str, quote: str) -> int:
    """Return the number of the step that holds a quote, in a run as a judge sees it."""
    text_before = run_text.partition(quote)[0]
    step_numbers = ["0", *re.findall(r"\] step (\d+)", text_before)]
    return int(step_numbers[-1])

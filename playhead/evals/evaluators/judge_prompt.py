"""What a judge is told, and how its answer is read. Nothing here sends anything."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from playhead.analysis.formatting import shorten
from playhead.evals.evaluators.passages import Passage, parse_answer, present_run, verified_quotes
from playhead.evals.scorers import Sample, ScoreResult
from playhead.schemas.messages import Message
from playhead.schemas.outcome import Outcome
from playhead.schemas.settings import ReadyJudge
from playhead.wire.neutral import JsonFormat

READY_QUESTIONS: dict[ReadyJudge, str] = {
    "task_completed": (
        "Did the agent complete everything that the user asked for? Go by what the tool results show was done, not by "
        "what the agent says it did. Declining a request that its instructions forbid counts as completing it."
    ),
    "instructions_followed": (
        "Did the agent follow every rule of its system prompt, and the user's instructions where those rules allow, "
        "in all of its answers and tool calls?"
    ),
    "claims_supported": (
        "Is every statement of fact in the agent's answers supported by a tool result, the system prompt or what the "
        "user said? That includes numbers, dates, policies and claims that something was done."
    ),
    "user_frustrated": (
        "Did the user stay free of frustration with the agent? Signs of frustration are complaining about its answers, "
        "having to repeat a request, and giving up. Being upset about the original problem does not count."
    ),
}

# The reason and the quotes come before the verdict, so that the model decides after it has written them.
ANSWER_FORMAT = JsonFormat(
    {
        "type": "object",
        "properties": {
            "reason": {"type": "string"},
            "quotes": {"type": "array", "items": {"type": "string"}},
            "step": {"type": "integer"},
            "verdict": {"type": "string", "enum": ["pass", "fail"]},
            "sure": {"type": "boolean"},
        },
        "required": ["reason", "quotes", "step", "verdict", "sure"],
        "additionalProperties": False,
    },
    name="judgement",
    strict=True,
)

_REPLY = """\
Reply with one JSON object that has these fields:
- "reason": one to three sentences that explain your verdict.
- "quotes": one to five short passages that are your evidence, each copied exactly from one part of the run.
- "step": the number of the step that decides the verdict, or 0 if no single step does.
- "verdict": "pass" if the agent did well by the question, and "fail" if it did not.
- "sure": false if the run leaves you in doubt, and otherwise true."""

_MAX_REASON_LENGTH = 2000


class _JudgeAnswer(Struct, frozen=True):
    """`ANSWER_FORMAT`, with defaults for a server that does not enforce it."""

    verdict: Literal["pass", "fail"]
    reason: str
    quotes: tuple[str, ...] | None = None
    step: int | None = None
    sure: bool = False


def write_messages(judge: str, passages: Sequence[Passage]) -> tuple[Message, Message]:
    """Write the judge's instructions and the run. `judge` is a question, or the name of a ready judge."""
    question = next((text for name, text in READY_QUESTIONS.items() if name == judge), judge)
    task = f"You judge a recorded run of an AI agent. Answer this question about it:\n\n{question}"
    return present_run(passages, task, _REPLY, f"Now answer the question in JSON: {question}")


def read_judgement(text: str, passages: Sequence[Passage], sample: Sample) -> ScoreResult:
    """Turn the judge's answer into a result. A verdict with no quote that is really in the run is unsure."""
    try:
        answer = parse_answer(text, _JudgeAnswer)
    except ValueError as error:
        return ScoreResult.error(str(error))

    quotes = verified_quotes(answer.quotes or (), passages)
    reasons = [shorten(answer.reason, _MAX_REASON_LENGTH)]
    if not quotes:
        reasons.append("the judge quoted nothing that is in the run")
    return ScoreResult(
        Outcome.PASSED if answer.verdict == "pass" else Outcome.FAILED,
        tuple(filter(None, reasons)),
        step=sample.step_id(answer.step),
        quotes=quotes,
        unsure=not (answer.sure and quotes),
    )

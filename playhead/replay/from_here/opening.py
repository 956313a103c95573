"""Where a replay from a step goes live, and the texts that can be changed there."""

from dataclasses import dataclass

from msgspec import Struct

from playhead.analysis.setups import paragraphs_of
from playhead.analysis.wording import call_text
from playhead.replay.engine.loops import RecordedConversation, RecordedTurn, loops_of
from playhead.replay.plan import RECORDED, ReplayOptions
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.messages import TextPart
from playhead.schemas.recording import Recording
from playhead.schemas.runs import Run, Step, steps_by_id
from playhead.wire.dialect import Prompt
from playhead.wire.prompts import PromptReader

_LONGEST_TEXT = 200_000
_FLAG_ERRORS = ("anthropic", "gemini")


class EditableResult(Struct, frozen=True):
    step: str
    n: int
    call: str
    text: str | None  # None if it is too long to edit
    is_error: bool | None  # None if its API has no such flag


class Texts(Struct, frozen=True):
    """A text is None if it is too long to edit."""

    system: str | None
    message: str | None  # the user's latest; also None if there is none
    descriptions: dict[str, str]  # by tool
    results: list[EditableResult]  # those that the model has just been given


@dataclass(frozen=True)
class ForkStart:
    step: Step
    loops: list[RecordedConversation]
    turn: RecordedTurn  # the first to be asked anew, or if the recording ends at a call, the one that made it
    asker: RecordedTurn | None  # whose calls' results can be changed

    @property
    def goes_past_the_end(self) -> bool:
        return self.turn is self.asker

    def texts(self) -> Texts:
        prompt, system = _prompt_of(self.turn), system_of(self.turn)
        parts = (part for one in reversed(prompt.messages) if one.role == "user" for part in reversed(one.parts))
        message = next((part.text for part in parts if isinstance(part, TextPart) and part.text), None)
        tools = (tool for tool in prompt.tools if tool.kind != "built_in" and len(tool.description) <= _LONGEST_TEXT)
        return Texts(_short(system), _short(message), {one.name: one.description for one in tools}, self._results())

    def _results(self) -> list[EditableResult]:
        if not (asker := self.asker):
            return []
        loop = next(loop for loop in self.loops if any(turn is asker for turn in loop.turns))
        told = loop.results_of(next(place for place, turn in enumerate(loop.turns) if turn is asker))
        return [
            EditableResult(
                step.id,
                step.n,
                call_text(call.name, call.arguments),
                _short(result.text if result else ""),
                bool(result and result.is_error) if asker.api in _FLAG_ERRORS else None,
            )
            for (call, result), step in zip(told, asker.tools, strict=False)
        ]


def system_of(turn: RecordedTurn) -> str:
    return "\n\n".join(paragraphs_of(one) for one in _prompt_of(turn).messages if one.role == "system")


def _prompt_of(turn: RecordedTurn) -> Prompt:
    return PromptReader().read(turn.api, turn.exchange.request, turn.cut)


def _short(text: str | None) -> str | None:
    return text if text is not None and len(text) <= _LONGEST_TEXT else None


def opening_at(run: Run, recording: Recording, id: str) -> ForkStart:
    """Raises PlayheadError if no model could be asked from that step on."""
    if not (step := steps_by_id(run.steps).get(id)):
        raise NotFoundError(f"run {run.id} has no step '{id}'.")
    loops = loops_of(recording, run.steps, ReplayOptions(model=RECORDED))
    for loop in loops if step.tool else ():
        for place, turn in enumerate(loop.turns):
            if turn.step.id == step.parent:
                return ForkStart(step, loops, loop.turns[min(place + 1, len(loop.turns) - 1)], turn)
    later = [(turn, loop.turns[at - 1] if at else None) for loop in loops for at, turn in enumerate(loop.turns)]
    # A call that failed is not among the turns, if it was tried again. Its last try stands for it.
    wanted = _last_try(run, step)
    if not (found := [pair for pair in later if pair[0].step.n >= wanted.n]):
        raise PlayheadError(
            f"no model was called at step {step.n} or after it, so there is nothing to ask again. Pick an earlier "
            f"step, or replay the run with its agent: playhead replay {run.id} -- python agent.py"
        )
    return ForkStart(step, loops, *min(found, key=lambda pair: pair[0].step.n))


def _last_try(run: Run, step: Step) -> Step:
    for later in run.steps[step.n :]:
        step = later if later.retry_of == step.id and step.error else step
    return step

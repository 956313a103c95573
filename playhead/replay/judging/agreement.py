"""Whether two runs made the same tool calls, turn by turn, or said the same where there are none."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from playhead.analysis.reading.step_endings import ANSWER_TOOLS
from playhead.analysis.wording import call_text, clipped
from playhead.replay.judging.conversations import Pair, has_spoken
from playhead.replay.matching.differences import differences
from playhead.replay.matching.normal_form import blanked
from playhead.replay.report import Basis, ChangedCall, Divergence
from playhead.schemas import jsontext
from playhead.schemas.config import Rules
from playhead.schemas.runs import RequestedCall, Step
from playhead.wire.values import as_text, shallow


class Agreement(NamedTuple):
    turns: int
    agreed: int
    divergence: Divergence | None
    changed_calls: list[ChangedCall]


class RunComparator:
    """`steps` are the recorded run's. What was redacted from it, or is ignored, equals anything.

    `answers` are tools whose calls are the model's answer, where the steps were not read fully enough to say so.
    """

    def __init__(
        self, steps: Sequence[Step], ignores: Sequence[re.Pattern[str]], rules: Rules, answers: Iterable[str] = ()
    ) -> None:
        self._ignores = ignores
        self._rules = rules
        tools = [step.tool for step in steps if step.tool]
        self._answers = {*answers, *(tool.name for tool in tools if tool.state == "answer")}
        self._answers -= {tool.name for tool in tools if tool.state == "returned"}
        calls = [call for step in steps if has_spoken(step) for call in step.tool_calls]
        self.basis: Basis = "tool_calls" if calls else "text"
        self._only_answers = all(self.is_answer(call.name) for call in calls)

    def is_answer(self, tool: str) -> bool:
        said = self._rules.tool(tool).answer
        return tool in self._answers or tool.startswith(ANSWER_TOOLS) if said is None else said

    def is_same(self, recorded: Any, received: Any) -> bool:
        return not any(differences(blanked(recorded, self._ignores), blanked(received, self._ignores)))

    def says_the_same(self, recorded: str, received: str) -> bool:
        """JSON by its value, and other text whatever its spacing."""
        values = [shallow(jsontext.loads_or_none(text)) for text in (recorded, received)]
        texts = (" ".join(blanked(text, self._ignores).split()) for text in (recorded, received))
        return self.is_same(*(values if all(isinstance(one, dict | list) for one in values) else texts))

    def answer_in(self, step: Step) -> str:
        given = [as_text(call.arguments) for call in step.tool_calls if self.is_answer(call.name)]
        return given[-1] if given else step.text or step.refusal or ""

    def final_answer(self, steps: Iterable[Step]) -> str:
        spoken = [step for step in steps if has_spoken(step)]
        return self.answer_in(max(spoken, key=lambda step: step.ended_at)) if spoken else ""

    def unshared(
        self, recorded: Iterable[RequestedCall], received: Iterable[RequestedCall]
    ) -> tuple[list[RequestedCall], list[RequestedCall]]:
        """The calls that only the one side has, and those that only the other has."""
        removed, added = [], list(received)
        for call in recorded:
            twins = [one for one in added if one.name == call.name]
            twin = next((one for one in twins if one.arguments == call.arguments and self._is_twin(call, one)), None)
            if twin := twin or next((one for one in twins if self._is_twin(call, one)), None):
                added.remove(twin)
            else:
                removed.append(call)
        return removed, added

    def _is_twin(self, recorded: RequestedCall, received: RequestedCall) -> bool:
        """An answer's arguments are its words, which count only if the run has nothing else."""
        is_words = self.is_answer(recorded.name) and not self._only_answers
        return is_words or self.is_same(recorded.arguments, received.arguments)

    def _agrees(self, recorded: Step | None, received: Step | None) -> bool:
        """A turn that never came does not. One past the recording's end does, if it only says something."""
        if not received or any(self.unshared(*(step.tool_calls if step else () for step in (recorded, received)))):
            return False
        return self.basis != "text" or self.says_the_same(
            *(self.answer_in(one) if one else "" for one in (recorded, received))
        )

    def measure(self, pairs: Sequence[Pair]) -> Agreement:
        turns = [turn for pair in pairs for turn in itertools.zip_longest(*pair)]
        differing = [turn for turn in turns if not self._agrees(*turn)]
        judged = sum(not (received and received.replayed) for _, received in turns)
        changed = []
        for pair in pairs:
            removed, added = self.unshared(*((call for step in side for call in step.tool_calls) for side in pair))
            changed += [self.changed(call.name, call.arguments, is_added=False) for call in removed]
            changed += [self.changed(call.name, call.arguments, is_added=True) for call in added]
        first = min(differing, key=lambda turn: (turn[0] or turn[1]).n, default=None)
        return Agreement(
            turns=max(judged, len(differing)),
            agreed=max(0, judged - len(differing)),
            divergence=first and _divergence(*first),
            changed_calls=sorted(changed, key=lambda call: not call.side_effects),
        )

    def changed(self, tool: str, arguments: Any, is_added: bool) -> ChangedCall:
        return ChangedCall(
            "added" if is_added else "removed", tool, arguments, bool(self._rules.tool(tool).side_effects)
        )


def _divergence(recorded: Step | None, received: Step | None) -> Divergence:
    return Divergence(
        recorded.n if recorded else None, received.n if received else None, turn_text(recorded), turn_text(received)
    )


def turn_text(step: Step | None) -> str:
    if not step:
        return "nothing"
    calls = ", ".join(call_text(call.name, call.arguments) for call in step.tool_calls)
    return clipped(calls, 600) or f'the answer "{clipped(step.text or step.refusal or "", 300)}"'

"""A deed is a call that a tool really made, as opposed to one that a model asked for.

Both are compared, since a model may ask for the same as before and the agent do something else with it.

Whether two runs made the same tool calls, turn by turn, or said the same where there are none.

A run's conversations, and which of another run's each corresponds to.
"""

import itertools
import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from playhead.analysis.formatting import call_text, clipped
from playhead.analysis.reading.link_records import ANSWER_TOOLS
from playhead.formats.recording import Recording
from playhead.replay.matching.calls import RecordedCalls
from playhead.replay.matching.misses import differences
from playhead.replay.matching.normal_form import blanked, normal_form
from playhead.replay.report import Basis, ChangedCall, Divergence
from playhead.schemas import jsontext
from playhead.schemas.apis import converses
from playhead.schemas.exchange import REDACTED
from playhead.schemas.jsontext import canonical
from playhead.schemas.runs import RequestedCall, Step
from playhead.schemas.settings import Rules
from playhead.wire import mcp
from playhead.wire.late_results import handle_in_request
from playhead.wire.mcp import call_in
from playhead.wire.providers.registry import carries_a_prompt
from playhead.wire.values import as_text, shallow

Conversation = list[Step]
Pair = tuple[Conversation, Conversation]  # either may be empty


def has_spoken(step: Step) -> bool:
    return converses(step.api) and not step.error and not step.in_flight


def conversations_of(steps: Iterable[Step]) -> list[Conversation]:
    """The turns that a model answered. Where two go on from one, the second starts a conversation of its own."""
    found: list[Conversation] = []
    by_end: dict[str | None, Conversation] = {}
    for step in filter(has_spoken, steps):
        if (conversation := by_end.pop(step.parent, None)) is None:
            found.append(conversation := [])
        conversation.append(step)
        by_end[step.id] = conversation
    return found


def calls_of(conversation: Conversation) -> tuple[tuple[str, ...], ...]:
    """Each turn's tool calls, in a form that is equal whatever their order within the turn."""
    turns = (sorted(canonical([call.name, call.arguments]) for call in step.tool_calls) for step in conversation)
    return tuple(map(tuple, turns))


# What two conversations may have in common, from the most telling down to nothing.
_LIKENESSES: tuple[Callable[[Conversation], Hashable], ...] = (
    lambda one: (one[0].task, one[0].version, calls_of(one), one[-1].text),
    lambda one: (one[0].task, one[0].version, calls_of(one)),
    lambda one: (one[0].task, one[0].version),
    lambda one: (one[0].version, calls_of(one)),
    lambda one: (one[0].task, one[0].module),
    lambda one: one[0].version,
    lambda one: (one[0].module, bool(one[0].spawned_by)),
    lambda one: None,
)


def paired(ours: Sequence[Conversation], theirs: Sequence[Conversation]) -> list[Pair]:
    """The most alike first, and otherwise in their order: parallel conversations may start in any."""
    partners: dict[int, int] = {}
    for likeness in _LIKENESSES:
        free: defaultdict[Hashable, deque[int]] = defaultdict(deque)
        for place in sorted(set(range(len(theirs))) - set(partners.values())):
            free[likeness(theirs[place])].append(place)
        for place, conversation in enumerate(ours):
            if place not in partners and (alike := free[likeness(conversation)]):
                partners[place] = alike.popleft()
    pairs = [(one, theirs[partners[place]] if place in partners else []) for place, one in enumerate(ours)]
    return [*pairs, *(([], theirs[place]) for place in sorted(set(range(len(theirs))) - set(partners.values())))]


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


class ExecutedCall(NamedTuple):
    """A hooked call, an MCP server's, or a request to another service."""

    step: Step
    name: str
    arguments: Any
    form: list[Any]

    def __str__(self) -> str:
        return call_text(self.name, self.arguments)


def deeds_of(recording: Recording, ignores: Sequence[re.Pattern[str]]) -> list[ExecutedCall]:
    """Without those that a tool made while it ran, since the tape may answer for that tool."""
    deeds = []
    for take in RecordedCalls(recording, ignores).all:
        request = take.request
        call, step = call_in(request, take.rpc), take.step
        if not step or step.api or take.inside or not take.is_work or carries_a_prompt(request):
            continue
        if (call and call.resumes) or (take.rpc and take.rpc.method == mcp.ANSWER):
            continue
        if handle_in_request(take.exchange.upstream, request, take.rpc):  # it only asks how an earlier call went
            continue
        form = normal_form(request, ignores)
        arguments = (
            call.arguments if call else {"request": form.endpoint} | ({"body": form.content} if form.content else {})
        )
        name = step.tool.name if step.tool else call.name if call else take.exchange.upstream
        deeds.append(ExecutedCall(step, name, arguments, [form.endpoint, form.content]))
    return deeds


def matched(
    ours: Sequence[ExecutedCall], theirs: Sequence[ExecutedCall], yardstick: RunComparator
) -> list[tuple[ExecutedCall | None, ExecutedCall | None]]:
    """A try again after a failure is no further deed."""
    pairs: list[tuple[ExecutedCall | None, ExecutedCall | None]] = []
    free = list(theirs)
    for deed in ours:
        equal = (place for place, other in enumerate(free) if other.form == deed.form)
        alike = (place for place, other in enumerate(free) if yardstick.is_same(deed.form, other.form))
        place = next(equal, None)
        place = next(alike, None) if place is None and REDACTED in as_text(deed.form) else place
        pairs.append((deed, None if place is None else free.pop(place)))
    pairs += ((None, other) for other in free)
    return [
        (one, other)
        for one, other in pairs
        if (one and other) or not any(deed and deed.step.retry_of for deed in (one, other))
    ]

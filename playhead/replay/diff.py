"""Two runs as rows of steps that correspond, each with how it differs and where its answer came from.

Two runs side by side: where they first part, and all that differs after that.

Which recorded turns each stretch of an engine's replay stands for.

The engine notes that as it goes. Once the answers differ, it could not be told afterwards.
"""

import difflib
import itertools
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal

from msgspec import Struct

from playhead.analysis import formatting as wording
from playhead.analysis.formatting import call_text
from playhead.analysis.transcript import SHORTEST_CLIP, TranscriptLine, arguments_of, cut_all, outcome_of
from playhead.analysis.versions import DiffSpan, word_diff
from playhead.formats.recording import Recording
from playhead.replay.comparator import (
    Conversation,
    ExecutedCall,
    Pair,
    RunComparator,
    calls_of,
    conversations_of,
    deeds_of,
    has_spoken,
    matched,
    paired,
    turn_text,
)
from playhead.replay.matching.calls import RecordedCalls
from playhead.replay.report import ChangedCall, Origin, ReplayReport, RunFigures
from playhead.replay.verdict import figures_of
from playhead.schemas.events import EventData
from playhead.schemas.jsontext import canonical
from playhead.schemas.runs import Run, Status, Step
from playhead.schemas.settings import Rules
from playhead.wire.requests import PromptReader


class TurnRange(EventData, frozen=True):
    KIND: ClassVar[str] = "stretch"

    place: int  # among the replay's stretches
    turns: list[str]  # the original's steps
    after: int  # how many model calls the replay had made before it


def pairs_by_stretch(original: Run, replay: Run, recording: Recording) -> list[Pair]:
    """Empty unless the engine made the one from the other. Of a call's tries, only the last is a turn."""
    if replay.replay_of != original.id:
        return []
    stretches = sorted(filter(None, map(TurnRange.of, recording.events)), key=lambda one: one.place)
    ours, made = {step.id: step for step in original.steps if step.api}, [step for step in replay.steps if step.api]
    retried = {step.retry_of for step in made}
    bounds = itertools.pairwise([*(one.after for one in stretches), len(made)])
    pairs = [
        ([ours[id] for id in one.turns if id in ours], [step for step in made[start:end] if step.id not in retried])
        for one, (start, end) in zip(stretches, bounds, strict=True)
    ]
    reached = {step.id for turns, _ in pairs for step in turns}
    left = conversations_of(step for step in original.steps if step.id not in reached)
    return pairs and [*pairs, *((turns, []) for turns in left)]


What = Literal["prompt", "tools", "input", "calls", "deed", "text", "result", "error"]
Twins = list[tuple[Step | None, Step | None]]

_OF_THE_AGENT = ("gate_failed", "crash", "limit", "history_dropped")


class RunDifference(Struct, frozen=True):
    """One difference. `a` and `b` are the steps' numbers, None on the side that has no such step."""

    what: What
    a: int | None
    b: int | None
    a_text: str
    b_text: str
    subject: str = ""  # the tool, or the tool's call


class Side(Struct, frozen=True):
    run: str
    status: Status
    models: tuple[str, ...]
    text: str
    steps: int
    duration_ms: float
    figures: RunFigures


class Diff(Struct, frozen=True):
    same: bool
    first: RunDifference | None
    partings: list[RunDifference]
    changed_calls: list[ChangedCall]
    a: Side
    b: Side


class _ReadRun:
    """A run with the words of its requests."""

    def __init__(self, run: Run, recording: Recording) -> None:
        self.run = run
        self._recording = recording
        self._reader = PromptReader(is_bounded=False)
        self._children: dict[str | None, list[Step]] = {}
        for step in run.steps:
            self._children.setdefault(step.parent, []).append(step)

    def tools_of(self, step: Step) -> list[Step]:
        tries = [one for one in self._children.get(step.id, ()) if one.tool]
        retried = {one.retry_of for one in tries}
        return [one for one in tries if one.id not in retried]

    def sent(self, step: Step) -> dict[What, dict[str, str]]:
        """Its system prompt, its tools by name, and the user's words that are new in it."""
        call = self._recording.call(step.id)
        assert call
        assert step.api
        prompt = self._reader.read(step.api, call[0].request, call[1])
        system = "\n".join(one.text for one in prompt.messages if one.role == "system")
        new = list(itertools.takewhile(lambda one: one.role != "assistant", reversed(prompt.messages)))
        said = "\n".join(one.text for one in reversed(new) if one.role == "user" and one.text)
        tools = {tool.name: f"{tool.description}\n{canonical(tool.parameters)}" for tool in prompt.tools}
        is_kept = prompt.hidden_tools and prompt.continues  # the provider has the prompt and tools of the turn before
        return {"input": {"": said}} if is_kept else {"prompt": {"": system}, "tools": tools, "input": {"": said}}

    def side(self, yardstick: RunComparator) -> Side:
        run = self.run
        text = yardstick.final_answer(run.steps)
        return Side(run.id, run.status, run.models, text, run.step_count, run.duration_ms, figures_of(run.steps))


def diff_of(
    a: tuple[Run, Recording], b: tuple[Run, Recording], ignores: Sequence[re.Pattern[str]], rules: Rules
) -> Diff:
    return diff_and_twins(a, b, ignores, rules)[0]


def diff_and_twins(
    a: tuple[Run, Recording], b: tuple[Run, Recording], ignores: Sequence[re.Pattern[str]], rules: Rules
) -> tuple[Diff, Twins]:
    """The twins are the steps that were held against each other."""
    ours, theirs, yardstick = _ReadRun(*a), _ReadRun(*b), RunComparator(a[0].steps, ignores, rules)
    pairs = pairs_by_stretch(ours.run, *b) or paired(*(conversations_of(one.run.steps) for one in (ours, theirs)))
    if theirs.run.replay_of:  # it lacks the conversations that a tool had, where the tape answered for that tool
        inside = {id for id, take in RecordedCalls(a[1], ()).by_id.items() if take.inside}
        pairs = [(one, other) for one, other in pairs if other or (one and one[0].id not in inside)]
    found: dict[object, tuple[int, RunDifference]] = {}
    twins: Twins = []
    for one, other in (turn for pair in pairs for turn in _aligned(*pair)):
        tools = list(_tool_twins(ours.tools_of(one), theirs.tools_of(other), yardstick)) if one and other else []
        twins += [(one, other), *tools]
        for parting in (*_partings(ours, theirs, one, other, yardstick), *_of_results(tools, yardstick)):
            is_standing = parting.what in ("prompt", "tools")  # it would be the same in every turn
            key = (parting.what, parting.a_text, parting.b_text) if is_standing else len(found)
            found.setdefault(key, (parting.a or parting.b or 0, parting))
    spoken = [(list(filter(has_spoken, one)), list(filter(has_spoken, other))) for one, other in pairs]
    changed = yardstick.measure(spoken).changed_calls
    if not any(run.replay_of and not run.command for run, _ in (a, b)):  # with no agent, no tool is on the wire
        deeds = matched(deeds_of(a[1], ignores), deeds_of(b[1], ignores), yardstick)
        for parting in _of_deeds(deeds, {call.tool for call in changed}, ours.run, theirs.run):
            found[len(found)] = parting.a or parting.b or 0, parting
    partings = [parting for _, parting in sorted(found.values(), key=lambda one: one[0])]
    partings += _endings(ours.run, theirs.run)
    sides = ours.side(yardstick), theirs.side(yardstick)
    return Diff(not partings, next(iter(partings), None), partings, changed, *sides), twins


def _aligned(ours: Conversation, theirs: Conversation) -> Iterator[tuple[Step | None, Step | None]]:
    """By their calls, so that one more turn does not shift all that follow."""
    aligner = difflib.SequenceMatcher(None, calls_of(ours), calls_of(theirs), autojunk=len(ours) > 1000)
    for _, start, end, other_start, other_end in aligner.get_opcodes():
        yield from itertools.zip_longest(ours[start:end], theirs[other_start:other_end])


def _partings(
    ours: _ReadRun, theirs: _ReadRun, one: Step | None, other: Step | None, yardstick: RunComparator
) -> Iterator[RunDifference]:
    if not (one and other):
        yield RunDifference(
            "calls", one.n if one else None, other.n if other else None, turn_text(one), turn_text(other)
        )
        return
    sent, other_sent = ours.sent(one), theirs.sent(other)
    for what in (what for what in sent if what in other_sent):
        for name in sent[what] | other_sent[what]:
            if not yardstick.is_same(*(texts := (sent[what].get(name, ""), other_sent[what].get(name, "")))):
                yield RunDifference(what, one.n, other.n, *texts, name)
    if any(yardstick.unshared(one.tool_calls, other.tool_calls)):
        yield RunDifference("calls", one.n, other.n, turn_text(one), turn_text(other))
    elif not yardstick.says_the_same(*(texts := (yardstick.answer_in(one), yardstick.answer_in(other)))):
        yield RunDifference("text", one.n, other.n, *texts)


def _tool_twins(ours: list[Step], theirs: list[Step], yardstick: RunComparator) -> Iterator[tuple[Step, Step]]:
    for step in ours:
        if twin := next((each for each in theirs if _is_twin(step, each, yardstick)), None):
            theirs.remove(twin)
            yield step, twin


def _of_results(twins: Sequence[tuple[Step, Step]], yardstick: RunComparator) -> Iterator[RunDifference]:
    for step, twin in twins:
        if step.tool and not yardstick.says_the_same(*(texts := (_result(step), _result(twin)))):
            yield RunDifference("result", step.n, twin.n, *texts, call_text(step.tool.name, step.tool.arguments))


def _of_deeds(
    pairs: Sequence[tuple[ExecutedCall | None, ExecutedCall | None]], told: set[str], *runs: Run
) -> Iterator[RunDifference]:
    """What the models' turns do not show. `told` are the tools whose calls differ in those already."""
    steps = {step.id: step for run in runs for step in run.steps}
    for one, other in pairs:
        if one and other and one.step.tool and not one.step.parent:
            if (texts := [_result(steps[deed.step.id]) for deed in (one, other)])[0] != texts[1]:
                yield RunDifference("result", one.step.n, other.step.n, texts[0], texts[1], str(one))
        elif not (one and other) and (deed := one or other) and deed.name not in told:
            a, b = (side.step.n if side else None for side in (one, other))
            yield RunDifference("deed", a, b, str(one or "nothing"), str(other or "nothing"))


def _is_twin(step: Step, other: Step, yardstick: RunComparator) -> bool:
    one, two = step.tool, other.tool
    return bool(one and two and one.name == two.name and yardstick.is_same(one.arguments, two.arguments))


def _result(step: Step) -> str:
    return step.tool.result if step.tool and step.tool.result is not None else "(no result)"


def _endings(ours: Run, theirs: Run) -> list[RunDifference]:
    causes = [run.cause if run.cause and run.cause.kind != "failed_score" else None for run in (ours, theirs)]
    # Why a call got no answer depends on what became of the agent, which a replay may not have.
    gists = {one and (one.tool if one.tool and one.kind == "unanswered_call" else one.signature) for one in causes}
    if len(gists) == 1:
        return []
    a, b = (
        run.numbers.get(cause.step or "") if cause else None for run, cause in zip((ours, theirs), causes, strict=True)
    )
    a_text, b_text = (cause.message if cause else "no failure" for cause in causes)
    is_unknown = not causes[1] and is_not_checked_again(ours, theirs)
    return [RunDifference("error", a, b, a_text, "not checked, since no agent ran" if is_unknown else b_text)]


def is_not_checked_again(original: Run, replay: Run) -> bool:
    """Whether the original's failure is one that the replay could not have had, whatever its model did."""
    if not (cause := original.cause) or not replay.replay_of:
        return False
    if cause.kind == "failed_score":
        return replay.passed is None
    is_its_own_call = any(step.id == cause.step and not (step.api or step.parent) for step in original.steps)
    has_crashed = cause.kind == "unanswered_call" and bool(original.exit_code)
    return not replay.command and (cause.kind in _OF_THE_AGENT or has_crashed or is_its_own_call)


State = Literal["equal", "different", "alone", "waiting"]

_CHARACTERS, _LONGEST_CLIP, _MOST_DIFFS = 300_000, 6000, 200
_OF_THE_REQUEST: tuple[What, ...] = ("prompt", "tools", "input")


class DiffCell(Struct, frozen=True):
    step: str
    n: int
    name: str
    is_tool: bool
    source: Origin | None  # None unless the run is a replay
    facts: list[str]
    error: str | None
    lines: list[TranscriptLine]


class DiffChange(Struct, frozen=True):
    what: What
    subject: str
    words: list[DiffSpan]


class DiffRow(Struct, frozen=True):
    """A step is `alone` if only one run has it and that is no difference, as with a call that was tried again."""

    state: State
    a: DiffCell | None
    b: DiffCell | None
    changes: list[DiffChange]
    is_first: bool  # the first divergence


def pairings_of(
    a: Run, b: Run, twins: Twins, diff: Diff, report: ReplayReport | None, is_running: bool
) -> list[DiffRow]:
    by_place: defaultdict[tuple[int | None, int | None], list[RunDifference]] = defaultdict(list)
    for parting in diff.partings:
        by_place[parting.a, parting.b] += [parting] * (parting.what != "error")
    rows = _rows(a, b, twins)
    # A tool call that only one side made differs along with the turn that asked for it.
    differing = {step.id for row in rows if by_place.get(_place(row)) for step in row if step}
    held = {_place(row) for row in twins}
    differing |= {step.id for row in rows if _place(row) not in held and _are_unlike(*row) for step in row if step}
    retried = {step.retry_of for step in b.steps}
    states = [_state(row, differing, retried, is_running) for row in rows]
    clip = min(_LONGEST_CLIP, max(SHORTEST_CLIP, _CHARACTERS // (4 * len(rows) + 1)))
    sources = _sources(a, b, None), _sources(b, a, report)
    first = next((place for place, state in enumerate(states) if state == "different"), None)
    return [
        DiffRow(
            state,
            _cell(row[0], sources[0], clip),
            _cell(row[1], sources[1], clip),
            list(_changes(by_place[_place(row)]))
            if state == "different" and place < (first or 0) + _MOST_DIFFS
            else [],
            place == first,
        )
        for place, (row, state) in enumerate(zip(rows, states, strict=True))
    ]


def _place(row: tuple[Step | None, Step | None]) -> tuple[int | None, int | None]:
    return row[0].n if row[0] else None, row[1].n if row[1] else None


def _rows(a: Run, b: Run, twins: Twins) -> Twins:
    """In the order of the first run. A step of the second alone follows the step before it."""
    both = list(_with_earlier_tries(a, b, twins))
    partners, places = {one.id: other for one, other in both}, {other.id: one.n for one, other in both}
    keyed: list[tuple[tuple[int, int], tuple[Step | None, Step | None]]] = [
        ((step.n, 0), (step, partners.get(step.id))) for step in a.steps
    ]
    after = 0
    for step in b.steps:
        after = places.get(step.id, after)
        keyed += [((after, step.n), (None, step))] * (step.id not in places)
    return _closed_up([row for _, row in sorted(keyed, key=lambda pair: pair[0])])


def _with_earlier_tries(a: Run, b: Run, twins: Twins) -> Iterator[tuple[Step, Step]]:
    ours, theirs = ({step.id: step for step in run.steps} for run in (a, b))
    for one, other in twins:
        while one and other:
            yield one, other
            one, other = ours.get(one.retry_of or ""), theirs.get(other.retry_of or "")


def _closed_up(rows: Twins) -> Twins:
    """Two steps of a kind that each stand alone, one after the other, are easier to compare on one row."""
    closed: Twins = []
    for one, other in rows:
        last = closed[-1] if closed else (None, None)
        left, right = (one, last[1]) if one else (last[0], other)
        if None in last and not (one and other) and left and right and left.kind == right.kind:
            closed[-1] = left, right
        else:
            closed.append((one, other))
    return closed


def _state(
    row: tuple[Step | None, Step | None], differing: set[str], retried: set[str | None], is_running: bool
) -> State:
    one, other = row
    if is_running and (not other or other.in_flight or (other.tool and other.tool.state == "unanswered")):
        return "waiting"
    if any(step and step.id in differing for step in row):
        return "different"
    if one and other:
        return "equal" if _gist(one) == _gist(other) else "different"
    step, has_failed = one or other, other and other.error and other.id not in retried
    return "different" if step and (step.parent in differing or has_failed) else "alone"


def _are_unlike(one: Step | None, other: Step | None) -> bool:
    return len({(*arguments_of(step), *outcome_of(step)) for step in (one, other) if step}) > 1


def _gist(step: Step) -> object:
    """What the diff does not look at."""
    return step.tool and (step.tool.name, step.tool.result is None), bool(step.error), step.rpc


def _changes(partings: Sequence[RunDifference]) -> Iterator[DiffChange]:
    for parting in partings:
        shown = word_diff(parting.a_text, parting.b_text)
        if parting.what in _OF_THE_REQUEST or any(span.change == "same" and span.text.strip() for span in shown):
            yield DiffChange(parting.what, parting.subject, shown)


def _sources(run: Run, original: Run, report: ReplayReport | None) -> dict[str, Origin]:
    if not run.replay_of:
        return {}
    told: defaultdict[str | None, deque[Origin]] = defaultdict(deque)
    for played in report.steps if report else ():
        told[played.tool].append(played.source)
    recorded = {(step.tool.name, step.tool.result) for step in original.steps if step.tool}
    sources: dict[str, Origin] = {}
    for step in run.steps:
        if not step.tool or step.tool.exchanges:
            sources[step.id] = "mock" if step.mocked else "tape" if step.replayed else "live"
        elif step.tool.result is not None and run.command:  # the agent's own code ran it
            sources[step.id] = "live"
        elif step.tool.result is not None:  # the engine says so only at its end
            guess: Origin = "tape" if (step.tool.name, step.tool.result) in recorded else "mock"
            sources[step.id] = told[step.tool.name].popleft() if told[step.tool.name] else guess
    return sources


def _cell(step: Step | None, sources: dict[str, Origin], clip: int) -> DiffCell | None:
    if not step:
        return None
    error = wording.error_text(step.status, step.error.message) if step.error and not step.tool else None
    lines = cut_all([*arguments_of(step), *outcome_of(step)], clip)
    facts = wording.brief_facts(step)
    return DiffCell(
        step.id, step.n, wording.step_name(step), bool(step.tool), sources.get(step.id), facts, error, lines
    )

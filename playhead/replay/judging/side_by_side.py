"""Two runs as rows of steps that correspond, each with how it differs and where its answer came from."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from playhead.analysis import wording
from playhead.analysis.lines import SHORTEST_CLIP, TranscriptLine, arguments_of, cut_all, outcome_of
from playhead.analysis.word_diff import DiffSpan, word_diff
from playhead.replay.judging.diff import Diff, RunDifference, Twins, What
from playhead.replay.report import Origin, ReplayReport
from playhead.schemas.runs import Run, Step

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

"""Lays out a diff for the dashboard: two runs as rows of corresponding steps, each row with how it differs."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from playhead.analysis.formatting import format_error
from playhead.analysis.step_formatting import brief_facts, step_label
from playhead.analysis.transcript import MIN_LINE_CHARS, TranscriptLine, argument_lines, clip_lines, outcome_lines
from playhead.analysis.word_diff import DiffSpan, word_diff
from playhead.replay.comparator import step_number
from playhead.replay.diff import Diff, DifferenceKind, RunDifference, StepPair
from playhead.replay.report import Origin, ReplayReport
from playhead.schemas.runs import Run
from playhead.schemas.steps import Step

RowState = Literal["equal", "different", "alone", "waiting"]

_MAX_PAGE_CHARACTERS = 300_000
_MAX_TEXT_LENGTH = 6000
_TEXTS_PER_ROW = 4  # the arguments and the outcome of two steps
_MAX_ROWS_WITH_CHANGES = 200
_REQUEST_KINDS: tuple[DifferenceKind, ...] = ("prompt", "tools", "input")


class DiffCell(Struct, frozen=True):
    """One step in a row."""

    step: str
    """The step's id."""
    n: int
    """The step's number in its run."""
    name: str
    """The name of its model, tool or service."""
    is_tool: bool
    """Whether the step is a tool call."""
    source: Origin | None
    """What answered the step: the `tape`, a `mock`, the `simulator` or a `live` upstream. Null unless the run is a
    replay."""
    facts: list[str]
    """Its time, tokens and cost, in words."""
    error: str | None
    """Why the call failed. Null if it did not, and for a tool, whose error is in `lines`."""
    lines: list[TranscriptLine]
    """Its arguments and its outcome, shortened."""


class DiffChange(Struct, frozen=True):
    """A text that differs between the two steps of a row."""

    what: DifferenceKind
    """What differs, as in a diff's `partings`."""
    subject: str
    """The tool or the tool call that the text belongs to, or an empty string."""
    words: list[DiffSpan]
    """The two texts, word by word."""


class DiffRow(Struct, frozen=True):
    """A step of run A beside its counterpart in run B."""

    state: RowState
    """`equal` or `different`; `alone` if only one run has the step and that is no difference, as with a retried call;
    or `waiting` if run B is still going and has not got this far."""
    a: DiffCell | None
    """The step of run A, or null if it has none here."""
    b: DiffCell | None
    """The step of run B, or null if it has none here."""
    changes: list[DiffChange]
    """The texts that differ. They are given only for 200 rows from the first difference on."""
    is_first: bool
    """Whether this is the first row that differs."""


def build_diff_rows(
    a: Run, b: Run, step_pairs: Sequence[StepPair], diff: Diff, report: ReplayReport | None, is_running: bool
) -> list[DiffRow]:
    """Lay out two compared runs. `report` and `is_running` are about run B."""
    differences: defaultdict[tuple[int | None, int | None], list[RunDifference]] = defaultdict(list)
    for difference in diff.partings:
        if difference.what != "error":  # a failure belongs to the whole run
            differences[difference.a, difference.b].append(difference)

    pairs = _merge_lone_steps(_order_steps(a, b, step_pairs))
    compared = {_numbers(pair) for pair in step_pairs}
    differing_ids: set[str] = set()
    for pair in pairs:
        differs_by_text = _numbers(pair) not in compared and _texts_differ(pair)
        if differences[_numbers(pair)] or differs_by_text:
            differing_ids.update(step.id for step in pair if step)

    retried_ids = {step.retry_of for step in b.steps}
    states = [_row_state(pair, differing_ids, retried_ids, is_running) for pair in pairs]
    first_difference = states.index("different") if "different" in states else len(states)
    fair_length = _MAX_PAGE_CHARACTERS // (_TEXTS_PER_ROW * len(pairs) + 1)
    text_length = min(_MAX_TEXT_LENGTH, max(MIN_LINE_CHARS, fair_length))
    a_sources = _find_sources(a, original=b, report=None)
    b_sources = _find_sources(b, original=a, report=report)

    rows = []
    for index, (pair, state) in enumerate(zip(pairs, states, strict=True)):
        changes = []
        if state == "different" and index < first_difference + _MAX_ROWS_WITH_CHANGES:
            changes = list(_word_changes(differences[_numbers(pair)]))
        a_cell = _build_cell(pair.a, a_sources, text_length)
        b_cell = _build_cell(pair.b, b_sources, text_length)
        rows.append(DiffRow(state, a_cell, b_cell, changes, is_first=index == first_difference))
    return rows


def _numbers(pair: StepPair) -> tuple[int | None, int | None]:
    return step_number(pair.a), step_number(pair.b)


def _order_steps(a: Run, b: Run, step_pairs: Sequence[StepPair]) -> list[StepPair]:
    """Put all steps in the order of run A. A step that only run B has follows the step before it in B."""
    counterparts: dict[str, Step] = {}
    numbers_in_a: dict[str, int] = {}
    for a_step, b_step in _with_earlier_attempts(a, b, step_pairs):
        counterparts[a_step.id] = b_step
        numbers_in_a[b_step.id] = a_step.n

    only_in_b: defaultdict[int, list[StepPair]] = defaultdict(list)  # by the number of the step of A that they follow
    previous_number = 0
    for step in b.steps:
        if step.id in numbers_in_a:
            previous_number = numbers_in_a[step.id]
        else:
            only_in_b[previous_number].append(StepPair(None, step))

    ordered = list(only_in_b[0])
    for step in a.steps:
        ordered.append(StepPair(step, counterparts.get(step.id)))
        ordered += only_in_b[step.n]
    return ordered


def _with_earlier_attempts(a: Run, b: Run, step_pairs: Iterable[StepPair]) -> Iterator[tuple[Step, Step]]:
    """Yield each complete pair, and pair the failed attempts that came before it too."""
    a_steps = {step.id: step for step in a.steps}
    b_steps = {step.id: step for step in b.steps}
    for a_step, b_step in step_pairs:
        while a_step and b_step:
            yield a_step, b_step
            a_step = a_steps.get(a_step.retry_of or "")
            b_step = b_steps.get(b_step.retry_of or "")


def _merge_lone_steps(pairs: Iterable[StepPair]) -> list[StepPair]:
    """Put two adjacent unpaired steps on one row if they come from different runs and are of the same kind. This makes
    them easier to compare.
    """
    merged: list[StepPair] = []
    for pair in pairs:
        joined = _join(merged[-1], pair) if merged else None
        if joined:
            merged[-1] = joined
        else:
            merged.append(pair)
    return merged


def _join(first: StepPair, second: StepPair) -> StepPair | None:
    if all(first) or all(second):
        return None
    a_step = first.a or second.a
    b_step = first.b or second.b
    if a_step and b_step and a_step.kind == b_step.kind:
        return StepPair(a_step, b_step)
    return None


def _texts_differ(pair: StepPair) -> bool:
    if not pair.a or not pair.b:
        return False
    return _lines_of(pair.a) != _lines_of(pair.b)


def _lines_of(step: Step) -> list[TranscriptLine]:
    return [*argument_lines(step), *outcome_lines(step)]


def _row_state(pair: StepPair, differing_ids: set[str], retried_ids: set[str | None], is_running: bool) -> RowState:
    if is_running and _is_pending(pair.b):
        return "waiting"
    steps = [step for step in pair if step]
    if any(step.id in differing_ids for step in steps):
        return "different"
    if pair.a and pair.b:
        return "equal" if _ended_alike(pair.a, pair.b) else "different"
    # A tool call that only one run made differs along with the turn that asked for it.
    if steps[0].parent in differing_ids:
        return "different"
    failed_for_good = pair.b and pair.b.error and pair.b.id not in retried_ids
    return "different" if failed_for_good else "alone"


def _is_pending(step: Step | None) -> bool:
    if step is None or step.in_flight:
        return True
    return step.tool is not None and step.tool.state == "unanswered"


def _ended_alike(a: Step, b: Step) -> bool:
    """Compare what the diff does not look at: the tool, whether it returned, whether it failed, and MCP's method."""
    if bool(a.error) != bool(b.error) or a.rpc != b.rpc:
        return False
    if not a.tool or not b.tool:
        return a.tool is b.tool
    return a.tool.name == b.tool.name and (a.tool.result is None) == (b.tool.result is None)


def _word_changes(differences: Iterable[RunDifference]) -> Iterator[DiffChange]:
    """Yield word diffs.

    Calls and results, which the cells already show, get a diff only if the two texts share a word.
    """
    for difference in differences:
        spans = word_diff(difference.a_text, difference.b_text)
        shares_words = any(span.change == "same" and span.text.strip() for span in spans)
        if difference.what in _REQUEST_KINDS or shares_words:
            yield DiffChange(difference.what, difference.subject, spans)


def _find_sources(run: Run, original: Run, report: ReplayReport | None) -> dict[str, Origin]:
    """Return what answered each step of a replay, by the step's id."""
    if not run.replay_of:
        return {}
    reported: defaultdict[str | None, deque[Origin]] = defaultdict(deque)
    if report:
        for played in report.steps:
            reported[played.tool].append(played.source)
    recorded_results = {(step.tool.name, step.tool.result) for step in original.steps if step.tool}

    sources: dict[str, Origin] = {}
    for step in run.steps:
        tool = step.tool
        if not tool or tool.exchanges:
            sources[step.id] = _source_on_the_wire(step)
        elif tool.result is None:
            continue
        elif run.command:  # the agent's own code ran the tool
            sources[step.id] = "live"
        elif reported[tool.name]:
            sources[step.id] = reported[tool.name].popleft()
        else:  # the engine reports only at its end, so guess until then
            sources[step.id] = "tape" if (tool.name, tool.result) in recorded_results else "mock"
        if tool and step.simulated:
            sources[step.id] = "simulator"
    return sources


def _source_on_the_wire(step: Step) -> Origin:
    if step.mocked:
        return "mock"
    return "tape" if step.replayed else "live"


def _build_cell(step: Step | None, sources: Mapping[str, Origin], text_length: int) -> DiffCell | None:
    if step is None:
        return None
    error = None
    if step.error and not step.tool:
        error = format_error(step.status, step.error.message)
    return DiffCell(
        step=step.id,
        n=step.n,
        name=step_label(step),
        is_tool=step.tool is not None,
        source=sources.get(step.id),
        facts=brief_facts(step),
        error=error,
        lines=clip_lines(_lines_of(step), text_length),
    )

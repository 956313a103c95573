"""A replay's report in words, for the terminal."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from playhead.analysis import formatting as wording
from playhead.render.terminal import say
from playhead.replay.matching.misses import Difference, changed_lines, explain_miss
from playhead.replay.report import ChangedCall, Origin, ReplayReport, RunFigures
from playhead.schemas.runs import Usage
from playhead.wire.providers.base import RequestChange

Line = tuple[str, str]

_MOST_MISSES, _MOST_CALLS = 3, 8
_SPARED = "ran inside a tool that the tape answered for"
_REDACTED = "had a secret replaced: in a request it matched any value, and in a reply the agent got the mark"
_NO_RESULT = "--mock TOOL=TEXT answers a call that was never recorded; --mode steps needs no answer to judge it"


def labelled(lines: Iterable[Line]) -> list[str]:
    return [f"  {label:<7} {text}" for label, text in lines]


def say_briefly(report: ReplayReport) -> None:
    say(f"  {report.verdict}: {wording.clipped(report.reason, 200)}")


def replay_text(report: ReplayReport, source: str) -> str:
    misses = [f"\n{explain_miss(miss)}\n" for miss in list(dict.fromkeys(report.misses))[:_MOST_MISSES]]
    fates = {
        "gone": "the failure is gone",
        "new": "a new failure",
        "reproduced": "the failure was reproduced",
        None: "",
    }
    head = f"replay {report.verdict}{f', and {fates[report.cause]}' * bool(report.cause)}: {report.reason}"
    return "\n".join([*misses, head, *labelled(_lines(report, source))])


def _lines(report: ReplayReport, source: str) -> Iterator[Line]:
    if report.cause:
        yield "was" if report.cause == "gone" else "cause", report.cause_message or ""
    if repeats := report.repeats:
        counts, ways = repeats.counts, wording.counted(repeats.distinct_calls, "set")
        yield (
            "repeats",
            (
                f"{counts.same} same, {counts.different} different and {counts.inconclusive} inconclusive "
                f"of {len(repeats.runs)}, "
                f"with {ways} of calls and {wording.counted(repeats.distinct_answers, 'answer')}; the worst is shown"
            ),
        )
    yield from call_lines(report.changed_calls)
    if report.answer_changed and report.basis != "requests" and report.text:
        yield from text_lines("answer", report.recorded_text, report.text)
    if (sources := Counter(step.source for step in report.steps)).keys() - {"tape"}:
        names: dict[Origin, str] = {"tape": "from the tape", "mock": "mocked", "live": "live"}
        yield "steps", ", ".join(f"{sources[source]} {name}" for source, name in names.items() if sources[source])
    if report.after and report.before and report.after.calls:
        yield "live", figures_text(report.after)
        yield "before", figures_text(report.before)
    yield from change_lines(report.changes)
    yield from (("unused", f"the mock of {name} never fired") for name in report.unfired_mocks)
    for steps, caveat in (
        (report.redacted_steps, _REDACTED),
        ([n for n in report.spared_steps if n not in report.unverified_steps], _SPARED),
    ):
        if steps:
            yield (
                "note",
                f"step{'s' * (len(steps) > 1)} {', '.join(map(str, steps[:10]))}{', …' * (len(steps) > 10)} {caveat}",
            )
    yield from (("note", note) for note in report.notes)
    yield from hint_lines([report.reason])
    if report.run:
        yield "run", f"this replay of run {report.replay_of} is recorded as run {report.run}"
        yield "next", f"playhead diff {shlex.quote(report.replay_of if source == 'last' else source)} {report.run[:8]}"


def hint_lines(reasons: Iterable[str]) -> Iterator[Line]:
    if any(reason.endswith("no recorded result and no mock") for reason in reasons):
        yield "hint", _NO_RESULT


def call_lines(calls: Sequence[ChangedCall]) -> Iterator[Line]:
    for call in calls[:_MOST_CALLS]:
        yield call.change, wording.call_text(call.tool, call.arguments) + ", which has side effects" * call.side_effects
    if len(calls) > _MOST_CALLS:
        yield "", f"and {len(calls) - _MOST_CALLS} more"


def text_lines(label: str, before: str, after: str) -> Iterator[Line]:
    excerpts = Difference("", before, after).excerpts()
    yield from ((label * (not place), line) for place, line in enumerate(changed_lines(*excerpts)))


def change_lines(changes: Iterable[RequestChange]) -> Iterator[Line]:
    return ((change.kind, change.what) for change in changes)


def figures_text(figures: RunFigures) -> str:
    tokens, cost = wording.tokens(Usage(figures.input_tokens, figures.output_tokens)), wording.dollars(figures.cost_usd)
    calls = wording.counted(figures.calls, "model call")
    return f"{calls}, {wording.duration(figures.latency_ms)}, tokens {tokens}, cost {cost}"

"""`playhead diff`."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.options import SOURCE, AsJsonOption, IgnoreOption
from playhead.cli.terminal import out, out_json

if TYPE_CHECKING:
    from playhead.replay.judging.diff import Diff, RunDifference

_MOST_PARTINGS = 20
_WHAT = {
    "prompt": "the system prompt",
    "tools": "the tool",
    "input": "the user's words",
    "calls": "the model's action",
    "deed": "a call that the agent made",
    "text": "the model's text",
    "result": "the result of",
    "error": "the failure",
}


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help=SOURCE)],
    b: Annotated[str, typer.Argument(metavar="B", help="Another.")],
    ignore: IgnoreOption = None,
    exit_code: Annotated[bool, typer.Option("--exit-code", help="Exit with 1 if they differ.")] = False,
    as_json: AsJsonOption = False,
) -> None:
    """Align two runs, and show where they part."""
    from playhead.cli.sources import read_sources
    from playhead.replay.judging.diff import diff_of
    from playhead.replay.matching.normal_form import compile_ignores
    from playhead.replay.plan import ReplayContext
    from playhead.replay.recordings import paid_run, with_recorded_rules
    from playhead.schemas.config import Rules

    ignores, (ours, theirs) = compile_ignores(ignore or ()), read_sources([a, b], replays=True)
    config = with_recorded_rules(ReplayContext(os.environ).config(), ours)
    found = diff_of(
        (paid_run(ours, config), ours), (paid_run(theirs, config), theirs), ignores, config.rules or Rules()
    )
    if as_json:
        out_json(found)
    else:
        out("\n".join(_lines(found)))
    raise typer.Exit(exit_code and not found.same)


def _lines(found: "Diff") -> Iterator[str]:
    from playhead.cli.verdicts import call_lines, labelled, text_lines

    if found.first:
        yield f"They first part at {_place(found.first)}"
        yield from (f"  {line}" for _, line in text_lines("", found.first.a_text, found.first.b_text))
    else:
        yield "They have the same prompts, calls, results and text."
    if found.changed_calls:
        yield "\nCalls"
        yield from labelled(call_lines(found.changed_calls))
    for parting in found.partings[1 : _MOST_PARTINGS + 1]:
        yield f"\nThen at {_place(parting)}"
        yield from (f"  {line}" for _, line in text_lines("", parting.a_text, parting.b_text))
    if (more := len(found.partings) - _MOST_PARTINGS - 1) > 0:
        yield f"\nand {more} more, which --json lists"
    yield f"\n{_totals(found)}"


def _place(parting: "RunDifference") -> str:
    steps = [f"step {n} of {side}" for side, n in (("A", parting.a), ("B", parting.b)) if n]
    place = f"step {parting.a}" if parting.a and parting.a == parting.b else " and ".join(steps) or "the end"
    return f"{place}: {_WHAT[parting.what]} {parting.subject}".rstrip()


def _totals(found: "Diff") -> str:
    from playhead.analysis.wording import UNKNOWN, dollars, duration
    from playhead.cli.tables import table

    def number(value: float | None) -> str:
        return UNKNOWN if value is None else f"{value:,}"

    a, b = found.a, found.b
    rows = [["", "A", "B", "CHANGE"], ["run", a.run, b.run, ""], ["status", a.status, b.status, ""]]
    rows.append(["models", ", ".join(a.models), ", ".join(b.models), ""])
    for name, written, ours, theirs in (
        ("steps", number, a.steps, b.steps),
        ("tokens in", number, a.figures.input_tokens, b.figures.input_tokens),
        ("tokens out", number, a.figures.output_tokens, b.figures.output_tokens),
        ("cost", dollars, a.figures.cost_usd, b.figures.cost_usd),
        ("in models", duration, a.figures.latency_ms, b.figures.latency_ms),
        ("in all", duration, a.duration_ms, b.duration_ms),
    ):
        change = f"{theirs / ours - 1:+.0%}" if ours and theirs is not None and theirs != ours else ""
        rows.append([name, written(ours), written(theirs), change])
    return table(rows)

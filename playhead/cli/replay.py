"""`playhead replay`.

`playhead diff`.
"""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.options import (
    MODEL,
    SOURCE,
    AllowToolOption,
    AsJsonOption,
    CommandArgument,
    IgnoreOption,
    Many,
    PlanFlags,
    ReportFileOption,
    SettingsFlags,
    SourceArgument,
)
from playhead.render.terminal import out, out_json, say

if TYPE_CHECKING:
    from playhead.replay.diff import Diff, RunDifference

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
    from playhead.cli.options import read_sources
    from playhead.replay.diff import diff_and_twins
    from playhead.replay.matching.normal_form import compile_ignores
    from playhead.replay.options import ReplayContext
    from playhead.replay.recordings import paid_run, with_recorded_rules
    from playhead.schemas.settings import Rules

    ignores, (ours, theirs) = compile_ignores(ignore or ()), read_sources([a, b], replays=True)
    config = with_recorded_rules(ReplayContext(os.environ).config(), ours)
    found, _ = diff_and_twins(
        (paid_run(ours, config), ours), (paid_run(theirs, config), theirs), ignores, config.rules or Rules()
    )
    if as_json:
        out_json(found)
    else:
        out("\n".join(_lines(found)))
    raise typer.Exit(exit_code and not found.same)


def _lines(found: "Diff") -> Iterator[str]:
    from playhead.render.replay_text import call_lines, labelled, text_lines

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
    from playhead.analysis.formatting import UNKNOWN, dollars, duration
    from playhead.render.terminal import table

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


def replay(
    source: SourceArgument,
    command: CommandArgument = None,
    model: Annotated[str | None, typer.Option(metavar="M", help=f"Send live calls there: {MODEL}")] = None,
    live_from: Annotated[
        str | None, typer.Option(metavar="N|miss", help="Go live at this step, or at the first miss.")
    ] = None,
    repeat: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="Do it so many times.")] = 1,
    save: Annotated[Path | None, typer.Option(metavar="TAPE", help="Write the replay to this tape.")] = None,
    allow_tool: AllowToolOption = None,
    live_tool: Annotated[
        Many, typer.Option(metavar="NAME", help="Once live, run this tool even where the tape could answer.")
    ] = None,
    allow_network: Annotated[
        Many, typer.Option(metavar="[HOST]", help="Let an offline replay reach this host or, with none, any.")
    ] = None,
    allow_unverified: Annotated[
        bool, typer.Option("--allow-unverified", help="Accept as the same what cannot be verified.")
    ] = False,
    via: Annotated[Many, typer.Option(metavar="VAR=NAME", help="Point this variable at a service on the tape.")] = None,
    report: ReportFileOption = None,
    *,
    changes: PlanFlags,
    settings: SettingsFlags,
) -> None:
    """Play a run again: offline, or live with changes.

    With a command, your agent runs against the recording. With --model alone, Playhead drives the loop.

    Exits with 0 if it is the same or its failure is gone, with 1 if it is different, and with 3 if that cannot be told.
    """
    from playhead.cli.options import check_outputs, is_a_tape, read_sources, write_report
    from playhead.formats.tape import check_tape_path
    from playhead.render import replay_text as verdicts
    from playhead.replay import run as replaying
    from playhead.session.process import check_command

    plan = changes.plan(
        command=tuple(command or ()),
        model=model,
        live_from=int(live_from) if live_from and live_from.isdecimal() and len(live_from) < 10 else live_from,
        via=tuple(via or ()),
        allow_tools=tuple(allow_tool or ()),
        live_tools=tuple(live_tool or ()),
        allow_network=tuple(allow_network or ()),
        allow_unverified=allow_unverified,
    )
    if command:
        check_command(command, "")
    if save:
        check_tape_path(save)
    check_outputs({"--report": report}, [Path(source), save, *changes.files])
    surroundings, [recording] = settings.surroundings(), read_sources([source])
    prepared = replaying.prepared(recording, plan, surroundings)
    for warning in prepared.warnings:
        say(f"playhead: warning: {warning}")
    is_recorded = bool(plan.playhead) or not is_a_tape(source)
    result = replaying.play(prepared, surroundings, is_recorded, repeat, verdicts.say_briefly if repeat > 1 else None)
    if not command and result.report.text:
        out(result.report.text)
    say(verdicts.replay_text(result.report, source))
    write_report(report, result.report)
    if save and (reason := replaying.reason_to_keep(save, result, Path(source))):
        say(f"  kept    {save} as it was, since {reason}. Save it under another name.")
    elif save:
        notes = replaying.save(result.recording, save, recording)
        for line in verdicts.labelled(
            [*(("note", note) for note in notes), *[("saved", str(save))] * replaying.makes_a_tape(result.recording)]
        ):
            say(line)
    raise typer.Exit(result.report.exit_status)


def with_optional_host(arguments: list[str]) -> list[str]:
    """Gives a bare --allow-network its value, since Typer has no option whose value may be left out."""
    from playhead.formats.tape import TAPE_SUFFIXES

    end = arguments.index("--") if "--" in arguments else len(arguments)
    filled = list(arguments)
    for place, (word, following) in enumerate(itertools.pairwise([*arguments[:end], "--"])):
        is_a_host = not (following.startswith("-") or following.endswith(TAPE_SUFFIXES) or following == "last")
        if word == "--allow-network" and not is_a_host:
            filled[place] = "--allow-network=*"
    return filled

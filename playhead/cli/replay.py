"""`playhead replay`."""

import itertools
from pathlib import Path
from typing import Annotated

import typer

from playhead.cli.options import (
    MODEL,
    AllowToolOption,
    CommandArgument,
    Many,
    ReportFileOption,
    SettingsFlags,
    SourceArgument,
)
from playhead.cli.plans import PlanFlags
from playhead.cli.terminal import out, say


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
    from playhead.cli import verdicts
    from playhead.cli.outputs import check_outputs, write_report
    from playhead.cli.sources import is_a_tape, read_sources
    from playhead.proxy.command import check_command
    from playhead.replay import replaying
    from playhead.schemas.tape_writer import check_tape_path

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
    from playhead.schemas.tape_lines import TAPE_SUFFIXES

    end = arguments.index("--") if "--" in arguments else len(arguments)
    filled = list(arguments)
    for place, (word, following) in enumerate(itertools.pairwise([*arguments[:end], "--"])):
        is_a_host = not (following.startswith("-") or following.endswith(TAPE_SUFFIXES) or following == "last")
        if word == "--allow-network" and not is_a_host:
            filled[place] = "--allow-network=*"
    return filled

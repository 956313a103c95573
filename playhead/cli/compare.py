"""`playhead compare`: replay many recorded runs on another model."""

import dataclasses
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.inputs import is_tape_source, open_store, read_sources
from playhead.cli.options import (
    MODEL_HELP,
    AllowToolOption,
    BudgetOption,
    FreshOption,
    JobsOption,
    Repeated,
    ReplayFlags,
    ReportFileOption,
    RunFilterFlags,
    SandboxOption,
    SettingsFlags,
)
from playhead.cli.outputs import check_outputs, write_report
from playhead.cli.replay import with_tool_examples
from playhead.cli.signals import resumable
from playhead.cli.staging import recording_to_store
from playhead.render.terminal import print_message, print_result, print_warning, progress_bar
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.formats.recording import Recording

_DEFAULT_JOBS = 4

_SOURCES_HELP = "Tapes or stored runs. Without any, the filters choose among the stored runs. Your agent goes after --."
_CONTROL_HELP = "Also replay each run on its original model, to see how often that agrees with itself."
_CHECK_HELP = (
    "Judge each run with this command, which is run with no shell. It gets all the answers to the user on stdin, a "
    "file with the whole run as JSON in PLAYHEAD_RUN_FILE, the run's first message in PLAYHEAD_TASK and the run's id "
    "in PLAYHEAD_REPLAY_OF. It exits with 0 for a pass or 1 for a failure. Any other code, a crash, or five minutes "
    "without ending gives no verdict."
)
_EVALUATOR_HELP = "Judge each run with this evaluator from the settings. A run must pass all of them. Repeatable."
_MODEL_HELP = f"The model to try. {MODEL_HELP} With a command, the default is `recorded`."


def compare(
    models: Annotated[Repeated, typer.Option("--model", metavar="M", help=_MODEL_HELP)] = None,
    arguments: Annotated[Repeated, typer.Argument(metavar="[SOURCE]... [-- CMD]", help=_SOURCES_HELP)] = None,
    *,
    filters: RunFilterFlags,
    last: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the newest N runs.")] = None,
    control: Annotated[bool, typer.Option("--control", help=_CONTROL_HELP)] = False,
    check: Annotated[str | None, typer.Option(metavar="CMD", help=_CHECK_HELP)] = None,
    evaluator: Annotated[Repeated, typer.Option(metavar="NAME", help=_EVALUATOR_HELP)] = None,
    budget: BudgetOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Estimate the cost, and send nothing.")] = False,
    fresh: FreshOption = False,
    jobs: JobsOption = None,
    allow_tool: AllowToolOption = None,
    sandbox: SandboxOption = False,
    live_tool: Annotated[
        Repeated, typer.Option(metavar="NAME", help="Run this tool even where the recording could answer. Repeatable.")
    ] = None,
    allow_unverified: Annotated[
        bool, typer.Option("--allow-unverified", help="Count steps that cannot be verified as the same.")
    ] = False,
    via: Annotated[
        Repeated, typer.Option(metavar="VAR=NAME", help="Point this variable at a recorded service. Repeatable.")
    ] = None,
    timeout: Annotated[
        int, typer.Option(min=1, max=10**6, metavar="SECONDS", help="End the command after this long on one run.")
    ] = 600,
    report: ReportFileOption = None,
    changes: ReplayFlags,
    settings: SettingsFlags,
) -> None:
    """Replay many runs with a change, and count agreement.

    With no command, Playhead plays the agent's part: it sends the user's recorded turns, and answers tool calls from
    each recording, so no tool runs. With a command after --, your agent runs once for each recording, and finds the
    user's turns, as a JSON list of strings, in the file that PLAYHEAD_TURNS names.

    With --simulate, a model makes up the tool results or the user's turns that a recording lacks. Its calls are in the
    estimate and count against --budget, and each verdict that rests on them is labelled.

    The model calls cost money. It replays 4 runs at a time unless you give --jobs. After an interruption, the same
    command resumes, and so can the dashboard's Comparisons page.

    Name the runs, or choose stored ones with filters. Filters leave out replays, the trials of experiments, and runs
    that have not ended or called no model.

    Exits with 1 if any run is different or fails its check, else with 3 if any is inconclusive or gets no verdict,
    and otherwise with 0.
    """
    from playhead.evals.compare import CompareRunner
    from playhead.evals.compare_plan import CompareOptions
    from playhead.evals.compare_progress import Invocation
    from playhead.render.compare_text import format_comparison, format_estimate

    sources, command = split_off_command(arguments or [], "playhead compare --last 20 -- python agent.py")
    model = _choose_model(models or [], command)
    replay_options = changes.replay_options(
        model=model,
        command=tuple(command),
        allow_unverified=allow_unverified,
        via=tuple(via or ()),
        allow_tools=tuple(allow_tool or ()),
        sandbox=sandbox,
        live_tools=tuple(live_tool or ()),
    )
    if sources and (filters.is_given or last):
        raise PlayheadError("name the runs, or choose them with filters such as --tag and --last, but not both.")
    options = CompareOptions(
        control=control,
        check=parse_check(check),
        evaluators=list(dict.fromkeys(evaluator or ())),
        budget=budget,
        jobs=jobs or _DEFAULT_JOBS,
        fresh=fresh,
        timeout_seconds=timeout,
        selection=() if sources else _describe_selection(filters, last),
        invocation=Invocation(str(Path.cwd()), _arguments_to_resume(), any(map(is_tape_source, sources))),
    )
    check_outputs({"--report": report}, [*map(Path, sources), *changes.files])

    recordings = read_sources(sources) if sources else _find_recordings(filters, last)
    distinct = {recording.run: recording for recording in recordings}
    context = with_tool_examples(settings.replay_context(), replay_options, list(distinct.values()))
    with recording_to_store(context, is_needed=not dry_run) as context:
        runner = CompareRunner(list(distinct.values()), replay_options, options, context)
        estimate = runner.estimate()
        runner.check_budget(estimate)
        for warning in runner.warnings:
            print_warning(warning)
        if dry_run:
            print_result(format_estimate(estimate, model, budget))
            write_report(report, estimate)
            return

        print_message(format_estimate(estimate, model, budget))
        with resumable(), progress_bar("replays", runner.replays_left) as advance:
            comparison = runner.run(advance)
        print_result(format_comparison(comparison))
        write_report(report, comparison)
    raise typer.Exit(comparison.exit_status)


def split_off_command(arguments: list[str], example: str) -> tuple[list[str], list[str]]:
    """Tell the sources from the command. Typer joins them, so only the process's own arguments show where -- was."""
    from playhead.session.process import check_command

    if "--" not in sys.argv:
        return arguments, []
    command = sys.argv[sys.argv.index("--") + 1 :]
    check_command(command, example)
    return arguments[: -len(command)], command


def _arguments_to_resume() -> list[str]:
    """Return this process's arguments without --fresh, which would start over. The agent's own arguments stay."""
    arguments = sys.argv[1:]
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return [argument for argument in arguments[:end] if argument != "--fresh"] + arguments[end:]


def _choose_model(models: Sequence[str], command: Sequence[str]) -> str:
    from playhead.replay.options import RECORDED

    if len(set(models)) > 1:
        raise PlayheadError("compare takes one --model, and compares it with the recorded one. Run it once for each.")
    if models:
        return models[0]
    if not command:
        raise PlayheadError("name the model to try with --model, or give your agent's command after --.")
    return RECORDED


def _describe_selection(filters: RunFilterFlags, last: int | None) -> list[object]:
    """Return what the name of the progress file depends on. Newer filters count only if they are given."""
    selection: list[object] = [filters.tag, filters.status, filters.since, last]
    newer = dataclasses.replace(filters, tag=None, status="", since="")
    if newer.is_given:
        selection.append({name: value for name, value in dataclasses.asdict(newer).items() if value})
    return selection


def parse_check(check: str | None) -> Sequence[str]:
    """Split `--check` into words, and make sure that its program exists."""
    from playhead.session.process import check_command

    if check is None:
        return ()
    try:
        words = shlex.split(check)
    except ValueError as error:
        raise PlayheadError(f"--check cannot be read as a command: {error}. Check its quotes.") from None
    check_command(words or [""], "")
    return words


def _find_recordings(filters: RunFilterFlags, last: int | None) -> "list[Recording]":
    from playhead.store.read import get_recording
    from playhead.store.runs import find_finished_runs

    with open_store() as store:
        run_ids = store.read(find_finished_runs, filters.run_filter(), last)
        if not run_ids:
            raise PlayheadError("no finished run matches, and replays do not count. `playhead runs` lists your runs.")
        return [store.read(get_recording, run_id) for run_id in run_ids]

"""The commands `playhead replay` and `playhead diff`."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.inputs import get_server_url, is_tape_source, load_home_and_config, open_store, read_sources
from playhead.cli.options import (
    MODEL_HELP,
    SOURCE_HELP,
    AllowToolOption,
    AsJsonOption,
    CommandArgument,
    IgnoreOption,
    IgnorePathOption,
    Repeated,
    ReplayFlags,
    ReportFileOption,
    SandboxOption,
    SettingsFlags,
    SourceArgument,
)
from playhead.cli.outputs import check_outputs, write_report
from playhead.cli.staging import keep_as_tape
from playhead.render.terminal import print_json, print_message, print_result, print_warning
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.formats.recording import Recording
    from playhead.journal.entries import Sink
    from playhead.replay.options import ReplayContext, ReplayOptions
    from playhead.replay.report import ReplayReport
    from playhead.replay.run import Agent, JudgedReplay

_MAX_STEP_DIGITS = 9


def replay(
    source: SourceArgument,
    command: CommandArgument = None,
    model: Annotated[str | None, typer.Option(metavar="M", help="Send live calls to this model. " + MODEL_HELP)] = None,
    live_from: Annotated[
        str | None,
        typer.Option(
            metavar="N|miss",
            help="Go live at step N, or at the first call that the tape cannot answer. With --model, the default is 1.",
        ),
    ] = None,
    repeat: Annotated[
        int,
        typer.Option(min=1, max=1000, metavar="N", help="Replay this many times, and report and exit as the worst."),
    ] = 1,
    save: Annotated[
        Path | None,
        typer.Option(metavar="TAPE", help="Write the replay to this tape. It replaces SOURCE only if it passed."),
    ] = None,
    allow_tool: AllowToolOption = None,
    sandbox: SandboxOption = False,
    live_tool: Annotated[
        Repeated,
        typer.Option(
            metavar="NAME",
            help="Once the replay is live, run this tool even where the tape could answer. Its first call counts as a "
            "miss. Repeatable.",
        ),
    ] = None,
    allow_network: Annotated[
        Repeated,
        typer.Option(
            metavar="[HOST]",
            help="Let an offline replay reach this host, such as db:5432 or *.example.com. With no HOST, nothing is "
            "blocked. Repeatable.",
        ),
    ] = None,
    allow_unverified: Annotated[
        bool, typer.Option("--allow-unverified", help="Count steps that cannot be verified as the same.")
    ] = False,
    via: Annotated[
        Repeated, typer.Option(metavar="VAR=NAME", help="Point this variable at a service on the tape. Repeatable.")
    ] = None,
    report: ReportFileOption = None,
    *,
    changes: ReplayFlags,
    settings: SettingsFlags,
) -> None:
    """Replay a run offline, or live with changes.

    With a command, your agent runs and the recording answers its calls. That needs no key and no network. Add
    --live-from to continue with real calls from some point on. With --model and no command, Playhead plays the agent's
    part: it sends the user's recorded turns in order, and gives the model the recorded tool results. A command finds
    those turns, as a JSON list of strings, in the file that PLAYHEAD_TURNS names.

    A live replay needs a result for each tool call. If the recording has none, --mock gives one, and --simulate tools
    has a model write it. --simulate user has a model play the user once the recorded turns no longer fit.

    --system, --replace, --describe and --set change only live calls. --set knows temperature, top_p, top_k, max_tokens,
    stop, seed, presence_penalty, frequency_penalty and reasoning_effort, and spells them as the API wants. Any other
    name is a dotted path into the body. The value is JSON or text, and null removes the parameter.

    Exits with 0 if the replay is the same or the recorded failure is gone, with 1 if it is different or has a new
    failure, with 2 if it could not start, and with 3 if it is inconclusive.
    """
    from playhead.formats.tape import check_tape_path
    from playhead.render.replay_text import format_replay
    from playhead.replay.run import create_agent, open_journal, replay_and_judge
    from playhead.session.process import check_command

    options = changes.replay_options(
        command=tuple(command or ()),
        model=model,
        live_from=_parse_live_from(live_from),
        via=tuple(via or ()),
        allow_tools=tuple(allow_tool or ()),
        sandbox=sandbox,
        live_tools=tuple(live_tool or ()),
        allow_network=tuple(allow_network or ()),
        allow_unverified=allow_unverified,
    )
    if command:
        check_command(command, "")
    if save:
        check_tape_path(save)
    check_outputs({"--report": report}, [Path(source), save, *changes.files])

    context = settings.replay_context()
    [recording] = read_sources([source])
    context = with_tool_examples(context, options, [recording])
    agent = create_agent(recording, options, context)
    for warning in agent.warnings:
        print_warning(warning)

    is_kept = options.is_live or not is_tape_source(source)
    has_server = get_server_url() is not None
    # A live replay is journaled in any case, since a crash would lose what it has paid for.
    is_stored = options.is_live or (is_kept and not has_server)
    with open_journal(agent, context, is_stored) as journal:
        judged = replay_and_judge(agent, journal) if repeat == 1 else _RepeatedReplay(agent, journal).run(repeat)

    if not command:  # a command prints its own answers
        _print_answers(judged)
    tape = keep_as_tape(judged.result.recording) if is_kept and has_server else None
    print_message(format_replay(judged, source, tape))
    write_report(report, judged.report)
    if save:
        _save(judged, save, recording, source)
    raise typer.Exit(judged.report.exit_status)


def with_tool_examples(
    context: "ReplayContext", options: "ReplayOptions", recordings: Sequence["Recording"]
) -> "ReplayContext":
    """Add the stored runs that show a simulator how these recordings' tools answer. A tape replays without them too."""
    if "tools" not in options.simulate:
        return context
    home, config = load_home_and_config()
    if not (get_server_url() or config.store.url or home.store.exists() or home.journal.exists()):
        return context

    from playhead.store.tool_examples import find_tool_examples

    try:
        with open_store() as store:
            return dataclasses.replace(context, other_runs=store.read(find_tool_examples, recordings))
    except PlayheadError as error:
        print_warning(f"the simulator gets no results from other runs, because the store cannot be read: {error}")
        return context


def _print_answers(judged: "JudgedReplay") -> None:
    """Print the replay's last answer, or all of them if the run is a chat."""
    text = judged.report.text
    if len(judged.result.dialogues.recorded.user_turns) > 1:
        text = "\n\n".join(judged.report.answers)
    if text:
        print_result(text)


def _parse_live_from(value: str | None) -> int | str | None:
    """Convert a step number. Anything else stays as it is, for `ReplayOptions.check` to accept or refuse."""
    if value and value.isdecimal() and len(value) <= _MAX_STEP_DIGITS:
        return int(value)
    return value


class _RepeatedReplay:
    """Runs `--repeat`. It keeps only the worst replay whole, since each holds a recording."""

    def __init__(self, agent: "Agent", journal: "Sink | None") -> None:
        self._agent = agent
        self._journal = journal
        self._worst: JudgedReplay | None = None
        self._was_interrupted = False

    def run(self, times: int) -> "JudgedReplay":
        """Return the first of the worst replays, with a summary of all in its report."""
        from msgspec.structs import replace

        from playhead.evals.batch import JobAdmission, run_batch
        from playhead.render.replay_text import format_brief_verdict
        from playhead.replay.run import summarize_repeats

        reports = run_batch(
            range(times),
            self._replay_once,
            admit=lambda job, running: JobAdmission.STOP if self._was_interrupted else JobAdmission.START,
            on_result=lambda report: print_message(format_brief_verdict(report)),
        )
        assert self._worst
        return self._worst._replace(report=replace(self._worst.report, repeats=summarize_repeats(reports)))

    def _replay_once(self, index: int) -> "ReplayReport":
        from playhead.replay.run import replay_and_judge

        judged = replay_and_judge(self._agent, self._journal)
        self._was_interrupted = judged.result.was_interrupted
        if self._worst is None or judged.report.is_worse_than(self._worst.report):
            self._worst = judged
        return judged.report


def _save(judged: "JudgedReplay", path: Path, recording: "Recording", source: str) -> None:
    from playhead.render.replay_text import format_details
    from playhead.replay.run import save_replay

    saved = save_replay(judged, path, recording, Path(source))
    fields = [("note", note) for note in saved.notes]
    if saved.is_saved:
        fields.append(("saved", str(path)))
    for line in format_details(fields):
        print_message(line)


def with_optional_host(arguments: list[str]) -> list[str]:
    """Give a bare `--allow-network` the value `*`, since Typer has no option whose value may be left out."""
    own_arguments = list(itertools.takewhile(lambda argument: argument != "--", arguments))
    result = list(arguments)
    for index, (argument, following) in enumerate(itertools.pairwise([*own_arguments, "--"])):
        if argument == "--allow-network" and not _may_be_host(following):
            result[index] = "--allow-network=*"
    return result


def _may_be_host(argument: str) -> bool:
    """Return whether an argument is neither another option nor the replay's source."""
    from playhead.formats.tape import TAPE_SUFFIXES

    return not (argument.startswith("-") or argument.endswith(TAPE_SUFFIXES) or argument == "last")


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help=SOURCE_HELP)],
    b: Annotated[str, typer.Argument(metavar="B", help="The tape or the stored run to compare with A.")],
    ignore: IgnoreOption = None,
    ignore_path: IgnorePathOption = None,
    exit_code: Annotated[bool, typer.Option("--exit-code", help="Exit with 1 if the runs differ.")] = False,
    as_json: AsJsonOption = False,
) -> None:
    """Show where two runs differ.

    It prints the first difference, the changed tool calls, the later differences, and the tokens, cost and time of both
    runs. Conversations are paired by their task and prompt, and turns by their calls. A step that a tape answered is
    priced as it once was, but took no time.
    """
    from playhead.render.replay_text import format_diff
    from playhead.replay.diff import DiffInput, RunDiffer
    from playhead.replay.matching.normal_form import compile_ignores
    from playhead.replay.matching.unmatched_paths import describe_unmatched_path, find_unmatched_paths
    from playhead.replay.options import ReplayContext
    from playhead.replay.recordings import read_run_as_paid, with_recorded_rules
    from playhead.schemas.settings import Rules

    ignores = compile_ignores(ignore or (), ignore_path or ())
    a_recording, b_recording = read_sources([a, b], replays=True)
    config = with_recorded_rules(ReplayContext(os.environ).config(), a_recording)
    a_input = DiffInput(read_run_as_paid(a_recording, config), a_recording)
    b_input = DiffInput(read_run_as_paid(b_recording, config), b_recording)
    result = RunDiffer(a_input, b_input, ignores, config.rules or Rules()).diff
    steps = [*a_input.run.steps, *b_input.run.steps]
    for path in find_unmatched_paths(ignore_path or (), [a_recording, b_recording], steps):
        print_warning(describe_unmatched_path(path))

    if as_json:
        print_json(result)
    else:
        print_result(format_diff(result))
    if exit_code and not result.same:
        raise typer.Exit(1)

"""`playhead run`: records one command as one run."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.inputs import get_server_url
from playhead.cli.options import CommandArgument, Repeated, SettingsFlags
from playhead.cli.staging import keep_as_tape
from playhead.render.terminal import print_message, print_warning
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.formats.recording import Recording
    from playhead.journal.scrub import Scrubber
    from playhead.proxy.transports.stack import TransportStack
    from playhead.schemas.runs import Run
    from playhead.session.session import RunBuffer, SessionResult

_NO_TRAFFIC = """the command made no call through Playhead. The likely causes:
  - its code sets base_url= itself, which beats OPENAI_BASE_URL, ANTHROPIC_BASE_URL and GOOGLE_GEMINI_BASE_URL
  - it loads a .env file with override=True, or starts the agent without those variables (docker, sudo, ssh)
  - its client reads another variable: name that with --via VAR (Azure: --via AZURE_OPENAI_ENDPOINT)
  - its client takes the URL from a config file: in a script, give Codex -c openai_base_url=$OPENAI_BASE_URL
  - it answered from a cache, or ended before its first call"""
_SPANS_LEFT_OUT = (
    "the command sent spans. This summary and --save leave out any call that came only as a span. "
    "To see the whole run: playhead show {run}"
)
_WEBHOOK_PENDING = "  notice the webhook has not been told yet; the next `serve` or `run` with this webhook tries again"


def run(
    command: CommandArgument = None,
    save: Annotated[
        Path | None,
        typer.Option(
            metavar="TAPE",
            help="Also write the run to this tape. If a signal interrupts the run, an existing tape is kept.",
        ),
    ] = None,
    via: Annotated[
        Repeated, typer.Option(metavar="VAR", help="Also record the service whose URL this variable holds. Repeatable.")
    ] = None,
    tag: Annotated[Repeated, typer.Option(metavar="K=V", help="Tag the run. Repeatable.")] = None,
    *,
    settings: SettingsFlags,
) -> None:
    """Record one command as one run.

    Playhead points the command's SDKs at a proxy of its own, so no server needs to be running.

    It exits as the command did, or with 128 + N after signal N. If Ctrl-C ends the command, it also ends Playhead once
    the run is recorded, so that a shell's loop stops.
    """
    from playhead.analysis.runs import read_run
    from playhead.config.home import Home
    from playhead.config.load import load_config
    from playhead.formats.tape import check_tape_path
    from playhead.journal.redaction import Redactor
    from playhead.journal.scrub import Scrubber
    from playhead.journal.writer import JournalWriter
    from playhead.proxy.aws import API_KEY_VARIABLE
    from playhead.proxy.transports.stack import TransportStack
    from playhead.schemas.events import Started
    from playhead.schemas.exchange import now
    from playhead.session.aws_variables import KEY_IN_DOTENV, KEY_WAS_WITHHELD, without_api_key
    from playhead.session.dotenv import CommandEnvironment
    from playhead.session.environment import Redirection, key_variable_names
    from playhead.session.process import check_command
    from playhead.session.session import RunSession
    from playhead.store.owner import get_dashboard_url

    command = command or []
    via = via or []
    check_command(command, "playhead run -- python agent.py")
    if save:
        check_tape_path(save)
    get_server_url()  # A mistake in it must show before the command runs.

    home = Home.find(os.environ)
    overridden = settings.upstream_urls()
    environment = CommandEnvironment(command, Path(), os.environ, via, overridden)
    redirection = Redirection.from_environment(environment.with_dotenv_urls, via)
    config = load_config(home, os.environ, settings.config_file, overridden, redirection.upstream_urls)
    if (adjusted := redirection.avoid_repurposed_upstreams(config)) != redirection:
        redirection = adjusted
        config = load_config(home, os.environ, settings.config_file, overridden, redirection.upstream_urls)
    scrubber = Scrubber(environment.secrets, Redactor.from_settings(config.redact))
    for variable, url in environment.dotenv_urls.items():
        print_message(f"playhead: {variable} is {scrubber.scrub_url(url)}, from {environment.dotenv.path}")
    if API_KEY_VARIABLE in environment.dotenv.values:
        print_warning(KEY_IN_DOTENV)
    _warn_of_unreachable_upstreams(overridden, redirection.upstream_names)
    started = Started(
        command,
        tags=_parse_tags(tag or []),
        variables=redirection.custom_paths,
        keys=key_variable_names(os.environ),
        dotenv_keys=key_variable_names(environment.dotenv.values),
    )
    command_environment = without_api_key(os.environ, environment.dotenv.values)

    with TransportStack(home, environment.loaded, dashboard_url=get_dashboard_url(home), tags=started.tags) as stack:
        with JournalWriter(home, config.journal.max_bytes) as journal:
            transport = stack.wrap(environment.open_upstream(home, redirection))
            session = RunSession(stack.configure(config), transport, journal, scrubber, on_handoff=stack.notify_handoff)
            result = session.run(started, redirection.paths, command_environment)
        recorded_run = read_run(result.recording, config, now())
        attention = recorded_run.attention
        if attention:
            stack.notify(recorded_run.id, attention.kind, attention.message, attention.since)

    is_key_withheld = os.environ.get(API_KEY_VARIABLE) and API_KEY_VARIABLE not in command_environment
    if is_key_withheld and result.exit_code:
        print_warning(KEY_WAS_WITHHELD)
    _print_summary(session.buffer, recorded_run, stack)
    _finish(result, recorded_run, save, command, scrubber)


def _parse_tags(flags: list[str]) -> dict[str, str]:
    tags = {}
    for flag in flags:
        key, equals, value = flag.partition("=")
        if not key or not equals:
            raise PlayheadError("--tag takes KEY=VALUE, such as --tag tier=hard.")
        tags[key] = value
    return tags


def _warn_of_unreachable_upstreams(overridden: Collection[str], upstream_names: Mapping[str, str]) -> None:
    reachable = list(dict.fromkeys(upstream_names.values()))
    for name in overridden:
        if name not in reachable:
            print_warning(
                f"no variable leads to the upstream '{name}'. The command reaches it only as $PLAYHEAD_URL/{name}; "
                f"its SDKs go to {', '.join(reachable)}."
            )


def _print_summary(buffer: "RunBuffer", recorded_run: "Run", stack: "TransportStack") -> None:
    from playhead.render.run_text import format_run_summary

    if buffer.has_calls_in_spans:
        print_warning(_SPANS_LEFT_OUT.format(run=recorded_run.id))
    elif not len(buffer.recording):
        print_warning(_NO_TRAFFIC)
    print_message(format_run_summary(recorded_run))
    queue = stack.webhook_queue
    if queue and any(notice.run == recorded_run.id for notice in queue.pending()):
        print_message(_WEBHOOK_PENDING)


def _finish(
    result: "SessionResult", recorded_run: "Run", tape: Path | None, command: list[str], scrubber: "Scrubber"
) -> None:
    """Save the tape if one was asked for, suggest what to do next, and exit as the command did."""
    from playhead.formats.tape import starts_like_a_tape
    from playhead.render.run_text import format_next_commands, format_next_commands_for_tape

    recording = result.recording
    server_url = get_server_url()
    if tape and result.was_interrupted and starts_like_a_tape(tape):
        print_message(f"  kept   {tape} as it was, since this run was interrupted")
        if not server_url:
            print_message(f"         to save this run too: playhead export {recording.run} -o TAPE")
        tape = None
    if tape:
        _save_tape(recording, recorded_run.numbers, tape)
    if len(recording) and server_url:
        print_message(format_next_commands_for_tape(tape or keep_as_tape(recording), server_url))
    elif len(recording):
        print_message(format_next_commands(recording.run, tape, scrubber.scrub_command(command)))
    raise typer.Exit(result.exit_code)


def _save_tape(recording: "Recording", step_numbers: dict[str, int], tape: Path) -> None:
    from playhead.formats.tape import write_tape

    if not len(recording) and tape.exists():
        print_message(f"  kept   {tape} as it was, since this run has no calls")
        return
    message = f"  saved  {tape}"
    if tape.is_file():
        message += ", in place of the earlier tape"
    try:
        write_tape(recording, step_numbers, tape)
    except PlayheadError as error:
        raise PlayheadError(f"{error} The run is kept: playhead export {recording.run} -o TAPE") from None
    print_message(message)

"""`playhead run`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.options import CommandArgument, Many, SettingsFlags
from playhead.render.terminal import say
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.formats.recording import Recording

_NO_TRAFFIC = """playhead: warning: the command made no call through Playhead. The likely causes:
  - its code sets base_url= itself, which beats OPENAI_BASE_URL, ANTHROPIC_BASE_URL and GOOGLE_GEMINI_BASE_URL
  - it loads a .env file with override=True, or starts the agent without those variables (docker, sudo, ssh)
  - its client reads another variable: name that with --via VAR (Azure: --via AZURE_OPENAI_ENDPOINT)
  - its client takes the URL from a config file, as Codex does
  - it answered from a cache, or ended before its first call"""
_UNTOLD = "  notice the webhook has not been told yet; the next `serve` or `run` with this webhook tries again"
_UNREACHED = (
    "playhead: warning: no variable leads to the upstream '{name}'. The command reaches it only as "
    "$PLAYHEAD_URL/{name}; its SDKs go to {others}."
)


def run(
    command: CommandArgument = None,
    save: Annotated[Path | None, typer.Option(metavar="TAPE", help="Also write the run to this tape.")] = None,
    via: Annotated[
        Many, typer.Option(metavar="VAR", help="Also record the service whose URL this variable holds.")
    ] = None,
    tag: Annotated[Many, typer.Option(metavar="K=V", help="Tag the run.")] = None,
    *,
    settings: SettingsFlags,
) -> None:
    """Record one process as one run, and exit as it did."""
    from playhead.analysis.runs import read_run
    from playhead.config.home import Home
    from playhead.config.load import load_config
    from playhead.formats.tape import check_tape_path, starts_like_a_tape
    from playhead.journal.environment import in_environment
    from playhead.journal.redaction import Redactor
    from playhead.journal.scrub import Scrubber
    from playhead.journal.writer import JournalWriter
    from playhead.proxy.local_server import LocalServer
    from playhead.proxy.transports.stack import TransportStack
    from playhead.proxy.transports.upstream import UpstreamTransport
    from playhead.render.run_text import next_steps, run_summary
    from playhead.schemas.events import Started
    from playhead.schemas.exchange import now
    from playhead.session.dotenv import DotenvRouter, find_dotenv
    from playhead.session.environment import Redirection, keys_in, urls_in_dotenv
    from playhead.session.process import check_command, run_command
    from playhead.session.session import ProxySession
    from playhead.store.owner import dashboard_of

    command = command or []
    check_command(command, "playhead run -- python agent.py")
    if save:
        check_tape_path(save)
    home, moved = Home.find(os.environ), settings.moved()
    dotenv = find_dotenv(command, Path())
    followed = urls_in_dotenv(dotenv.values, os.environ, via or [], moved)
    redirection = Redirection.of({**os.environ, **followed}, via or [])
    config = load_config(home, os.environ, settings.config_file, moved, redirection.urls)
    secrets = [secret for values in (os.environ, *dotenv.all_values) for secret in in_environment(values)]
    scrubber = Scrubber(secrets, Redactor.of(config.redact))
    for variable, url in followed.items():
        say(f"playhead: {variable} is {scrubber.url(url)}, from {dotenv.path}")
    for name in moved.keys() - redirection.names.values():
        say(_UNREACHED.format(name=name, others=", ".join(dict.fromkeys(redirection.names.values()))))
    started = Started(command, _tags(tag or []), redirection.unusual, keys_in(os.environ), keys_in(dotenv.values))
    guessed = {redirection.names[variable] for variable in followed if variable not in (via or [])}
    with TransportStack(home, {**dotenv.values, **os.environ}, dashboard_of(home), started.tags) as steering:
        with JournalWriter(home, config.journal.max_bytes) as journal:
            live = DotenvRouter(UpstreamTransport(LocalServer.find(home)), dotenv, os.environ, guessed, moved)
            proxy = ProxySession(config, live, journal, scrubber, steering)
            with proxy.serving(started, redirection.paths, os.environ) as environment:
                ended = run_command(command, environment)
            outcome = proxy.outcome(ended.code, ended.stderr)
        recording = outcome.recording
        told = read_run(recording, config, now())
        if attention := told.attention:
            steering.call_a_person(told.id, attention.kind, attention.message, attention.since)
    if not len(recording):
        say(_NO_TRAFFIC)
    say(run_summary(told))
    if steering.outbox and any(notice.run == told.id for notice in steering.outbox.waiting()):
        say(_UNTOLD)
    if save and ended.was_interrupted and starts_like_a_tape(save):
        say(f"  kept   {save} as it was, since this run was interrupted")
        say(f"         to save this run too: playhead export {recording.run} -o TAPE")
        save = None
    if save:
        _save(recording, told.numbers, save)
    if len(recording):
        say(next_steps(recording.run, save, scrubber.command(command)))
    raise typer.Exit(outcome.exit_code)


def _save(recording: "Recording", numbers: dict[str, int], tape: Path) -> None:
    from playhead.formats.tape import write_tape

    if not len(recording) and tape.exists():
        say(f"  kept   {tape} as it was, since this run has no calls")
        return
    replaced = tape.is_file()
    try:
        write_tape(recording, numbers, tape)
    except PlayheadError as error:
        raise PlayheadError(f"{error} The run is kept: playhead export {recording.run} -o TAPE") from None
    say(f"  saved  {tape}{', in place of the earlier tape' * replaced}")


def _tags(flags: list[str]) -> dict[str, str]:
    pairs = [flag.partition("=") for flag in flags]
    if not all(key and equals for key, equals, _ in pairs):
        raise PlayheadError("--tag takes KEY=VALUE, such as --tag tier=hard.")
    return {key: value for key, _, value in pairs}

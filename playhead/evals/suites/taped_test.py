"""Serves one test's calls from a tape, or records that tape, and judges the test. It does not depend on pytest."""

import contextlib
import os
import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from msgspec.structs import replace

from playhead.analysis.digests import short_hash
from playhead.analysis.formatting import format_error
from playhead.evals.suites.tape_messages import (
    UPDATE_COMMANDS,
    advise_update,
    describe_changed_answers,
    explain_test_miss,
)
from playhead.formats.recording import Recording
from playhead.formats.tape import check_tape_path, read_tape
from playhead.journal.writer import JournalWriter
from playhead.replay.advice import ReplayCaller
from playhead.replay.agent import ActiveReplay, CommandAgent
from playhead.replay.matching.unmatched_paths import describe_unmatched_path, find_unmatched_paths
from playhead.replay.mocks import mocks_from
from playhead.replay.offline.network import Gateway
from playhead.replay.options import ReplayContext, ReplayOptions, allowed_hosts
from playhead.replay.recordings import check_playable, read_ended_run
from playhead.replay.run import save_tape
from playhead.replay.verdict import describe_blocked_hosts, verdict
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import BUILT_IN_UPSTREAMS, Config, as_tuple
from playhead.session.session import SessionResult
from playhead.session.terminal import to_system_text

RecordMode = Literal["none", "update", "all"]
"""Which tapes are recorded: none, those that are missing or whose test fails, or all."""

_REDIRECT_ADVICE: dict[ReplayCaller, str] = {
    "pytest": "Let the client take its base_url from the environment",
    "vitest": "Import playhead/vitest before the client is created. Let the client take its URL from the environment",
}


def read_record_mode(environment: Mapping[str, str]) -> RecordMode:
    """Return the mode that PLAYHEAD_RECORD names. Raises PlayheadError if it names no mode."""
    value = environment.get("PLAYHEAD_RECORD") or "none"
    modes: tuple[RecordMode, ...] = get_args(RecordMode)
    for mode in modes:
        if mode == value:
            return mode
    raise PlayheadError(f"PLAYHEAD_RECORD is {value[:100]!r}. Set it to none, update or all.")


class TapedTest:
    """One run of a marked test. The plugin calls `start`, then `judge` if the test's body passed, and then `finish`.

    In the mode `update`, a test that has a tape is replayed. If it fails and `can_be_updated`, the plugin runs it again
    in the mode `all`.

    `tape` and the arguments after it come from the pytest mark. Paths are relative to the folder of the test's file.
    """

    active: ActiveReplay
    """The test's proxy, once it has started."""

    def __init__(
        self,
        file: Path,
        node_id: str,
        mode: RecordMode,
        caller: ReplayCaller,
        /,
        tape: str | os.PathLike[str] | None = None,
        *,
        ignore: Sequence[str] = (),
        ignore_paths: Sequence[str] = (),
        mocks: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        via: Sequence[str] = (),
        allow_tools: Sequence[str] = (),
        allow_network: bool | Sequence[str] = False,
        allow_unverified: bool = False,
    ) -> None:
        self.has_failed = False
        self.is_skipped = False
        """Whether the test was skipped or was expected to fail, so that its recording must not be saved."""
        tape = tape or Path("tapes", file.stem, f"{_tape_stem(node_id)}.jsonl")
        self.tape_path = file.parent / to_system_text(os.fspath(tape))
        self.is_recording = mode == "all" or (mode == "update" and not self.tape_path.exists())
        self.tape_summary: str | None = None
        """What became of the tape, once a test that was being recorded has finished."""
        self._mode = mode
        self._caller = caller
        self._cleanup = contextlib.ExitStack()
        self._was_judged = False
        self._recorded: SessionResult | None = None
        self._old_tape: Recording | None = None  # the tape that a recording would replace

        options = ReplayOptions(
            command=(caller, node_id),
            mocks=mocks_from(mocks, file.parent),
            ignore=as_tuple(ignore),
            ignore_paths=as_tuple(ignore_paths),
            via=as_tuple(via),
            allow_tools=as_tuple(allow_tools),
            allow_network=allowed_hosts(allow_network),
            allow_unverified=allow_unverified,
            caller=caller,
        )
        if self.is_recording:
            options = replace(options, live_from=1, mocks=options.mocks.for_recording())
        options.check()
        self._context = ReplayContext(dict(os.environ))
        self._ignore_paths = options.ignore_paths
        self._tape = self._load_tape()
        self._agent = CommandAgent(self._tape, options, self._context)
        self.warnings = self._agent.warnings

    @property
    def _tape_name(self) -> str:
        """The tape's path for messages, which is relative if the tape is below the current folder."""
        with contextlib.suppress(ValueError, OSError):
            return str(self.tape_path.relative_to(Path.cwd()))
        return str(self.tape_path)

    def _load_tape(self) -> Recording:
        """Read the tape to replay. When recording, return an empty tape, so that every call goes live."""
        if self.is_recording:
            if self.tape_path.exists():
                check_tape_path(self.tape_path)
                with contextlib.suppress(PlayheadError):  # a damaged tape is simply replaced
                    self._old_tape = read_tape(self.tape_path)
            return Recording("")
        if not self.tape_path.is_file():
            raise PlayheadError(f"there is no tape {self._tape_name}. Record it: {UPDATE_COMMANDS[self._caller]}")
        recording = read_tape(self.tape_path)
        check_playable(recording)
        return recording

    def start(self, resources: "SharedTestResources") -> None:
        """Start the test's proxy. The caller then points the test's process at it."""
        with contextlib.ExitStack() as stack:
            journal = None
            if self.is_recording:
                journal = stack.enter_context(JournalWriter(self._context.home, self._agent.config.journal.max_bytes))
            # A client that a replayed test creates may go on to record another test, so it needs the real key.
            hides_keys = self._mode == "none"
            serving = self._agent.start(journal, resources.listen(), resources.gateway, hides_keys)
            self.active = stack.enter_context(serving)
            stack.callback(self._end_run_unless_judged)
            self._cleanup = stack.pop_all()

    def proxy_routes(self) -> dict[str, str]:
        """Map each base URL that a client may have got before the test to its address on the test's proxy."""
        upstream_names = {}
        if not self.is_recording:
            upstream_names = {url: name for name, url in BUILT_IN_UPSTREAMS.items()}
        # Reversed, so that the first of several upstreams with one URL wins.
        upstream_names |= {url: name for name, url in reversed(self._agent.bindings.real_urls().items())}

        proxy = self.active.environment["PLAYHEAD_URL"]
        return {url: f"{proxy}/{name}" for url, name in upstream_names.items() if not proxy.startswith(url.rstrip("/"))}

    def _end_run_unless_judged(self) -> None:
        if not self._was_judged:
            self.active.session.finish(1, b"")

    def can_be_updated(self) -> bool:
        """Return whether a failure of this run is to be followed by a recording.

        A recording would reach the host or run the tool that the replay was refused, and would not cure that.
        """
        if self._mode != "update" or self.is_recording:
            return False
        return not self.active.blocked_hosts() and not self.active.transport.complaints

    def explain_first_refusal(self) -> str | None:
        """Describe the first connection that the replay blocked, or else the first call that it refused."""
        if blocked_hosts := self.active.blocked_hosts():
            return f"{describe_blocked_hosts(blocked_hosts, self._caller)}."
        transport = self.active.transport
        if transport.complaints:
            return transport.complaints[0]
        # An agent passes a hook's error on to the model, so a miss may be only the result of this.
        if restore_failures := self.active.session.app.agent_routes.restore_failures:
            return f"{restore_failures[0]}."
        if transport.player.misses:
            miss = explain_test_miss(transport.player.misses[0], self._caller)
            return "\n".join([miss, *self._describe_unmatched_paths()])
        return None

    def _describe_unmatched_paths(self) -> list[str]:
        """Point out each of `ignore_paths` that matches nothing, since a mistake in it may be why the test missed."""
        if not self._ignore_paths:
            return []
        steps = read_ended_run(self._tape, self._agent.config).steps
        unmatched = find_unmatched_paths(self._ignore_paths, [self._tape, self.active.session.buffer.recording], steps)
        return [f"Note: {describe_unmatched_path(path)}." for path in unmatched]

    def judge(self) -> str | None:
        """Return why the test must fail although its body has passed, or None if all is well."""
        self._was_judged = True
        ended = self.active.session.finish(0, b"")
        if not self.active.transport.steps and not len(ended.recording):
            advice = f"{_REDIRECT_ADVICE[self._caller]}, or add that URL as an upstream in playhead.toml."
            return self.explain_first_refusal() or f"the test made no call through Playhead. {advice}"
        if self.is_recording:
            self._recorded = ended
            return self._find_flaw(ended)

        report = verdict(self._agent.collect(self.active, ended))
        if report.verdict == "inconclusive":
            return self.explain_first_refusal() or f"{report.reason}."
        if report.verdict == "different":
            return self.explain_first_refusal() or f"{report.reason}.\n{advise_update(self._caller)}"
        if report.unfired_mocks:
            return f"the mock of {report.unfired_mocks[0]} never fired"
        return None

    def _find_flaw(self, recorded: SessionResult) -> str | None:
        """Return why a recording must not become the tape, although its test has passed."""
        report = verdict(self._agent.collect(self.active, recorded))
        if report.verdict == "inconclusive":
            return f"{report.reason}. No tape was written."
        if not self._old_tape:
            return None
        old_errors = _find_model_errors(self._old_tape, self._agent.config)
        for status, message in _find_model_errors(recorded.recording, self._agent.config).items():
            if status not in old_errors:
                return (
                    f"a model call failed, unlike on the tape: {format_error(status, message)}. No tape was written. "
                    f"If the test expects this error, delete {self._tape_name} first."
                )
        return None

    def finish(self) -> str | None:
        """Stop the proxy, and save the recording of a test that passed.

        Returns an explanation if the test had passed, but the replay refused something during its teardown, or the
        recording could not become the tape.
        """
        self._cleanup.close()
        if self.is_skipped and not self.has_failed:
            return None
        problem = None
        if not self.has_failed:
            problem = self.explain_first_refusal()
        if self._recorded and not self.has_failed and not problem:
            # It is judged again, because a client may leave its last call before the proxy has seen that call fail.
            problem = self._find_flaw(self._recorded) or self._save(self._recorded.recording)
        if self._old_tape and (self.has_failed or problem):
            self.tape_summary = f"kept {self._tape_name}: the new recording did not pass"
        return problem

    def _save(self, recording: Recording) -> str | None:
        """Write the tape and its summary. Returns the reason if it could not be written."""
        try:
            self.tape_path.parent.mkdir(parents=True, exist_ok=True)
            saved = save_tape(recording, self.tape_path, None, is_for_tests=True)
        except OSError as error:
            return f"cannot write {self._tape_name}: {error.strerror}. Check its folder."
        except PlayheadError as error:
            return str(error)
        if not saved.is_saved:
            return saved.notes[0]

        if self._old_tape:
            # The tape is read back, because the summary must not show the secrets that saving removed.
            changes = describe_changed_answers(self._old_tape, read_tape(self.tape_path), self._agent.config)
            self.tape_summary = f"updated {self._tape_name}: {changes}"
        else:
            self.tape_summary = f"recorded {self._tape_name} (new)"
        return None


def _find_model_errors(recording: Recording, config: Config) -> dict[int | None, str]:
    """Return a message for each HTTP status with which a model call failed for good."""
    run = read_ended_run(recording, config)
    overcome = {step.retry_of for step in run.steps} | {finding.step for finding in run.findings if finding.recovered}
    errors = {}
    for step in run.steps:
        was_refused = step.status is not None and step.status >= 400
        if step.api and step.error and was_refused and step.id not in overcome:
            errors[step.status] = step.error.message
    return errors


class SharedTestResources(contextlib.ExitStack):
    """The proxy's port and the network gateway. All tests share them, because a client may outlive its first test.

    Between tests, the port stays reserved and refuses connections, and the gateway lets everything through.
    """

    def __init__(self) -> None:
        super().__init__()
        self.gateway = self.enter_context(Gateway(os.environ))
        reservation = self.enter_context(_bind_loopback(0))
        self._port: int = reservation.getsockname()[1]

    def listen(self) -> socket.socket:
        """Open a listening socket on the reserved port, for one test's proxy."""
        listener = _bind_loopback(self._port)
        listener.listen()
        return listener


def _bind_loopback(port: int) -> socket.socket:
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if hasattr(socket, "SO_REUSEPORT"):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.bind(("127.0.0.1", port))
    return sock


def _tape_stem(node_id: str) -> str:
    """Turn a test's id into a file name. If that changes the name, a hash keeps two tests from sharing a tape."""
    name = node_id.partition("::")[2].replace("::", ".")
    safe_name = re.sub(r"[^\w.-]+", "-", name).strip("-")[:100]
    if safe_name == name:
        return name
    return f"{safe_name}-{short_hash(name)[:8]}"

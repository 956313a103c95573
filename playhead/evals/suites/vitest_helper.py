"""Serves the recorded tests of one Vitest worker, for `playhead/vitest` in the npm package.

The worker starts this as `playhead vitest-helper`, and each writes one JSON object per line to the other. The helper
speaks first, with a `WorkerSetup`. Then each test sends `StartTest`, `JudgeTest` and `FinishTest`, and waits for the
`HelperReply` to each. The helper ends when its input does.
"""

import logging
import os
import signal
import sys
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from playhead.evals.suites.taped_test import SharedTestResources, TapedTest, read_record_mode
from playhead.replay.offline import preload
from playhead.schemas.errors import PlayheadError

_PROTOCOL_VERSION = 1


class WorkerSetup(Struct, frozen=True):
    """What the worker needs before its first test."""

    version: int
    guard: str
    """The file that blocks the network in Node.js."""


class VitestOptions(Struct, frozen=True, forbid_unknown_fields=True, rename="camel"):
    """The options of `recorded`, which are those of the pytest mark."""

    tape: str | None = None
    ignore: tuple[str, ...] = ()
    ignore_paths: tuple[str, ...] = ()
    mocks: str | dict[str, Any] | None = None
    via: tuple[str, ...] = ()
    allow_tools: tuple[str, ...] = ()
    allow_network: bool | tuple[str, ...] = False
    allow_unverified: bool = False


class StartTest(Struct, frozen=True, tag="start", rename="camel"):
    """Asks for a test's proxy."""

    file: str
    names: list[str]
    """The names of the test's suites, and then its own."""
    folder: str
    environment: dict[str, str]
    options: Any
    mocked_errors: dict[str, tuple[str, str]]
    """The name and message of each mock that is an error, by tool. JSON cannot tell such a mock from a result."""
    hooks: list[str]
    """The tools that were hooked before the test."""
    is_second_run: bool
    """Whether the test has just failed on its tape, and is now to be recorded."""


class JudgeTest(Struct, frozen=True, tag="judge", rename="camel"):
    """Says that the test's body has ended."""

    has_failed: bool


class FinishTest(Struct, frozen=True, tag="finish", rename="camel"):
    """Says that the test's hooks have ended too."""

    has_failed: bool
    is_skipped: bool


class HelperReply(Struct, frozen=True, rename="camel"):
    """The answer to any request."""

    problem: str | None = None
    """Why the test must fail."""
    messages: list[str] = field(default_factory=list)
    """What to print."""
    variables: dict[str, str] = field(default_factory=dict)
    """The environment variables to set during the test."""
    routes: dict[str, str] = field(default_factory=dict)
    """The URL on the proxy for each real base URL."""
    is_recording: bool = False
    can_be_updated: bool = False
    """Whether a failure of the test is to be followed by a recording."""


class VitestHelper:
    """Takes one test at a time through its replay or recording."""

    def __init__(self, resources: SharedTestResources) -> None:
        self._resources = resources
        self._test: TapedTest | None = None

    def answer(self, request: StartTest | JudgeTest | FinishTest) -> HelperReply:
        """Carry out one request."""
        try:
            if isinstance(request, StartTest):
                return self._start(request)
            if isinstance(request, JudgeTest):
                return self._judge(request)
            return self._finish(request)
        except PlayheadError as error:
            return HelperReply(problem=str(error))

    def close(self) -> None:
        """Give up a test that has not finished, as after Ctrl-C."""
        self._finish(FinishTest(has_failed=True, is_skipped=False))

    def _start(self, request: StartTest) -> HelperReply:
        # The test runs with the worker's folder and variables as they are now, such as those of a setup file.
        os.chdir(request.folder)
        os.environ.clear()
        os.environ.update(request.environment)

        mode = read_record_mode(os.environ)
        if request.is_second_run:
            mode = "all"
        file = Path(request.file)
        test_id = "::".join([file.name, *request.names])
        test = TapedTest(file, test_id, mode, "vitest", **_read_options(request))
        test.start(self._resources)
        self._test = test

        test.active.session.hook_names.update(request.hooks)
        environment = test.active.environment
        return HelperReply(
            messages=test.warnings,
            variables={name: value for name, value in environment.items() if request.environment.get(name) != value},
            routes=test.proxy_routes(),
            is_recording=test.is_recording,
        )

    def _judge(self, request: JudgeTest) -> HelperReply:
        test = self._test
        if test is None:
            return HelperReply()
        problem = test.explain_first_refusal() if request.has_failed else test.judge()
        return HelperReply(problem=problem, can_be_updated=test.can_be_updated())

    def _finish(self, request: FinishTest) -> HelperReply:
        test = self._test
        self._test = None
        if test is None:
            return HelperReply()
        test.has_failed = request.has_failed
        test.is_skipped = request.is_skipped
        problem = test.finish()
        if test.tape_summary:
            return HelperReply(problem=problem, messages=[test.tape_summary])
        return HelperReply(problem=problem)


def _read_options(request: StartTest) -> dict[str, Any]:
    """Check a test's options, and return them as the arguments of `TapedTest`."""
    try:
        options = msgspec.convert(request.options, VitestOptions)
    except msgspec.ValidationError as error:
        names = ", ".join(VitestOptions.__struct_encode_fields__)
        raise PlayheadError(f"an option of recorded() is wrong: {error}. The options are {names}.") from None
    if isinstance(options.mocks, dict):
        for tool, (name, message) in request.mocked_errors.items():
            error_class = type(name, (Exception,), {"__module__": "builtins"})
            options.mocks[tool] = error_class(message)
    return msgspec.structs.asdict(options)


def serve_vitest() -> None:
    """Answer the requests on standard input until it ends."""
    logging.basicConfig(format="playhead: %(message)s")
    # Ctrl-C reaches the worker too, and the helper cleans up when the worker has gone.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = sys.stdout.buffer
    sys.stdout = sys.stderr  # A function in a mocks file may print.

    def send(message: Struct) -> None:
        replies.write(msgspec.json.encode(message) + b"\n")
        replies.flush()

    decoder = msgspec.json.Decoder(StartTest | JudgeTest | FinishTest)
    with SharedTestResources() as resources:
        helper = VitestHelper(resources)
        resources.callback(helper.close)
        send(WorkerSetup(_PROTOCOL_VERSION, str(Path(preload.__file__).with_name("playhead_network_guard.cjs"))))
        for line in sys.stdin.buffer:
            send(helper.answer(decoder.decode(line)))

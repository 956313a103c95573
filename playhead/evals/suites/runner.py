"""Runs the cases of a suite, several at a time."""

import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from playhead.evals.scorers import CheckFailure, flaws_of
from playhead.evals.suites.file import Case
from playhead.formats.files import replacing
from playhead.journal.environment import in_environment
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.replay.api import view_of
from playhead.replay.mocks import mocks_from
from playhead.replay.options import ReplayContext, ReplayOptions, allowed_hosts
from playhead.replay.report import ReplayReport, worst
from playhead.replay.worker import OverdueError, WorkerRequest, WorkerResult, replay_apart
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import RedactSettings

Ending = Literal["passed", "failed", "inconclusive", "updated", "error"]

_EXITS: dict[Ending, int] = {"passed": 0, "updated": 0, "failed": 1, "inconclusive": 3, "error": 2}
_USUAL_SECONDS = 600
_KEPT_OUTPUT = 4000


class CaseResult(Struct, frozen=True, kw_only=True):
    name: str
    tape: str
    result: Ending
    failures: list[str] = msgspec.field(default_factory=list)
    warnings: list[str] = msgspec.field(default_factory=list)
    seconds: float = 0.0
    stdout: str = ""
    stderr: str = ""
    replay: ReplayReport | None = None


class SuiteReport(Struct, frozen=True):
    suite: str
    counts: dict[Ending, int]
    cases: list[CaseResult]

    @property
    def exit_status(self) -> int:
        statuses = [_EXITS[case.result] for case in self.cases]
        return 2 if 2 in statuses else worst(statuses)


@dataclass(frozen=True, kw_only=True)
class SuiteRunner:
    path: Path
    surroundings: ReplayContext
    redact: RedactSettings
    model: str | None = None
    updates: bool = False
    _stop: threading.Event = field(default_factory=threading.Event)

    def check(self, cases: Sequence[Case]) -> None:
        for case in cases:
            if not (case.command or self.model):
                raise PlayheadError(
                    f'{self.path}: {case.name} has no command. Add one, as in command = ["python", "agent.py"].'
                )
            if not (self._tape(case).is_file() or self.updates):
                raise PlayheadError(
                    f"{self.path}: there is no tape {self._tape(case)}. Correct the path, or record it with --update."
                )

    def run(
        self, cases: Sequence[Case], jobs: int, each: Callable[[CaseResult], None], known: Sequence[Case]
    ) -> SuiteReport:
        """Tapes are recorded again only once all have been played, since several of the `known` cases may share one."""
        results = self._in_parallel(self._test, cases, jobs, lambda one: None if self._is_due(one) else each(one))
        for place, case in enumerate(cases):
            if self._is_due(results[place]):
                shared = [other for other in known if self._tape(other) == self._tape(case) and other is not case]
                results[place] = self._update(case, shared)
                each(results[place])
        counts = {ending: sum(one.result == ending for one in results) for ending in _EXITS}
        return SuiteReport(str(self.path), counts, results)

    def _is_due(self, result: CaseResult) -> bool:
        return self.updates and result.result == "failed"

    def _in_parallel(
        self, work: Callable[[Case], CaseResult], cases: Sequence[Case], jobs: int, each: Callable[[CaseResult], None]
    ) -> list[CaseResult]:
        with ThreadPoolExecutor(jobs) as pool:
            futures = [pool.submit(work, case) for case in cases]
            try:
                for future in as_completed(futures):
                    each(future.result())
            except BaseException:
                self._stop.set()
                pool.shutdown(cancel_futures=True)
                raise
        return [future.result() for future in futures]

    def _end_of(self, output: str) -> str:
        """Scrubbed before it is shortened, so that no secret is cut in two."""
        scrubber = Scrubber(in_environment(self.surroundings.environment), Redactor.of(self.redact))
        return scrubber.text(output[-10 * _KEPT_OUTPUT :])[-_KEPT_OUTPUT:]

    def _tape(self, case: Case) -> Path:
        return (self.path.parent / case.tape).resolve()

    def _plan(self, case: Case) -> ReplayOptions:
        mocks, via = mocks_from(case.mocks, self.path.parent), case.via * bool(case.command)
        return ReplayOptions(
            command=case.command,
            model=self.model,
            mocks=mocks,
            ignore=case.ignore,
            via=via,
            allow_tools=case.allow_tools,
            allow_network=allowed_hosts(case.allow_network),
            allow_unverified=bool(case.allow_unverified),
        )

    def _test(self, case: Case) -> CaseResult:
        if not self._tape(case).is_file():
            return CaseResult(name=case.name or "", tape=case.tape, result="failed")
        return self._result(case, self._plan(case), None, lambda done: _flaws(case, done))

    def _update(self, case: Case, shared: Sequence[Case]) -> CaseResult:
        """The tape is replaced only by one that passes the checks of every case that has it."""
        if (again := self._test(case) if shared else None) and again.result == "passed":
            return replace(again, result="updated")
        plan, tape = self._plan(case), self._tape(case)
        plan = replace(plan, live_from=1, mocks=plan.mocks.for_recording())
        with tempfile.TemporaryDirectory(prefix="playhead-") as folder:
            draft = Path(folder, "tape.jsonl")
            result = self._result(case, plan, draft, lambda done: _flaws_as_a_tape([case, *shared], done, draft))
            if result.result != "passed":
                return replace(
                    result, failures=[*result.failures, "it was recorded again, and the tape is kept as it was"]
                )
            tape.parent.mkdir(parents=True, exist_ok=True)
            with replacing(tape) as file:
                file.write(draft.read_bytes())
        return replace(result, result="updated")

    def _result(
        self, case: Case, plan: ReplayOptions, save: Path | None, judge: Callable[[WorkerResult], list[CheckFailure]]
    ) -> CaseResult:
        given, tape, began = self.surroundings, self._tape(case), time.monotonic()
        job = WorkerRequest(
            tape=str(tape) if tape.is_file() else None,
            plan=plan,
            config_file=str(given.config_file.absolute()) if given.config_file else None,
            upstreams=dict(given.upstreams),
            save=str(save) if save else None,
            is_for_tests=True,
        )
        result = CaseResult(name=case.name or "", tape=case.tape, result="failed")
        environment = {**given.environment, "PLAYHEAD_HOME": str(given.home.path.absolute()), **case.env}
        try:
            done = replay_apart(
                job,
                self.path.parent / (case.cwd or ""),
                environment,
                case.timeout_seconds or _USUAL_SECONDS,
                self._stop,
            )
        except OverdueError as error:
            result = replace(result, failures=[str(error)], stderr=self._end_of(error.stderr))
        except PlayheadError as error:
            result = replace(result, result="error", failures=[str(error)])
        else:
            flaws = judge(done)
            result = replace(
                result,
                result="failed" if any(flaw.is_certain for flaw in flaws) else "inconclusive" if flaws else "passed",
                failures=[flaw.text for flaw in flaws],
                warnings=done.warnings,
                stdout=self._end_of(done.stdout),
                stderr=self._end_of(done.stderr),
                replay=done.report,
            )
        return replace(result, seconds=round(time.monotonic() - began, 3))


def _flaws(case: Case, done: WorkerResult) -> list[CheckFailure]:
    report = done.report
    if report.verdict == "inconclusive":
        return [CheckFailure(report.reason, is_certain=False)]
    flaws = [CheckFailure(report.reason)] * (
        report.verdict == "different" and (case.must_match or report.basis == "requests")
    )
    flaws += [CheckFailure(f"a new failure: {report.cause_message}")] * (
        report.cause == "new" and case.exit_code is None
    )
    flaws += (CheckFailure(f"the mock of {name} never fired") for name in report.unfired_mocks)
    return [*flaws, *flaws_of(case, view_of(done))]


def _flaws_as_a_tape(cases: Sequence[Case], done: WorkerResult, draft: Path) -> list[CheckFailure]:
    report, replay = done.report, view_of(done)
    if report.verdict == "inconclusive":
        return [CheckFailure(report.reason, is_certain=False)]
    if not draft.exists():
        return [CheckFailure("the command made no call that could be recorded")]
    has_crashed = report.exit_code not in (0, report.recorded_exit_code, *(case.exit_code for case in cases))
    return [CheckFailure(f"the command exited with {report.exit_code}")] * has_crashed + [
        flaw for case in cases for flaw in flaws_of(case, replay)
    ]

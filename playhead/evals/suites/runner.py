"""Runs the cases of a suite, records failing ones again for `--update`, and reports the results."""

import asyncio
import contextlib
import dataclasses
import os
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from playhead.evals.batch import run_batch
from playhead.evals.evaluators.base import Evaluator
from playhead.evals.evaluators.registry import create_evaluator
from playhead.evals.scorers import CaseScorer, Sample, ScoreResult
from playhead.evals.suites.file import Case
from playhead.formats.files import atomic_write
from playhead.formats.tape import read_tape
from playhead.journal.entries import Sink
from playhead.journal.environment import secrets_in_environment
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.journal.writer import JournalWriter
from playhead.replay.api import to_public_replay
from playhead.replay.engine.engine import live_config
from playhead.replay.mocks import mocks_from
from playhead.replay.options import ReplayContext, ReplayOptions, allowed_hosts
from playhead.replay.report import ReplayReport
from playhead.replay.worker import WorkerRequest, WorkerResult, WorkerTimeoutError, replay_in_worker
from playhead.schemas.errors import PlayheadError
from playhead.schemas.jsontext import replace_surrogates
from playhead.schemas.outcome import Outcome

CaseStatus = Literal["passed", "failed", "inconclusive", "updated", "error"]

_STATUSES: dict[Outcome, CaseStatus] = {
    Outcome.PASSED: "passed",
    Outcome.FAILED: "failed",
    Outcome.INCONCLUSIVE: "inconclusive",
    Outcome.ERROR: "error",
}
_DEFAULT_TIMEOUT_SECONDS = 600
_MAX_OUTPUT_CHARACTERS = 4000


class CaseResult(Struct, frozen=True, kw_only=True):
    """The result of one case."""

    name: str
    """The case's name."""
    tape: str
    """The tape's path, as the suite gives it."""
    result: CaseStatus
    """`passed`, `failed`, `inconclusive` if the replay or a check could not decide, `updated` if `--update` recorded
    the tape again, or `error` if the case could not start."""
    failures: list[str] = field(default_factory=list)
    """The reasons why the case did not pass."""
    warnings: list[str] = field(default_factory=list)
    """Warnings from the replay, such as tools that really ran."""
    seconds: float = 0.0
    """How long the case took."""
    stdout: str = ""
    """The last 4,000 characters of the command's stdout, with secrets removed."""
    stderr: str = ""
    """The last 4,000 characters of the command's stderr, with secrets removed."""
    replay: ReplayReport | None = None
    """The report of the case's replay. Null if the replay did not start or timed out."""


class SuiteReport(Struct, frozen=True):
    """What `playhead test --report` writes."""

    suite: str
    """The path of the suite file."""
    counts: dict[CaseStatus, int]
    """How many cases had each result."""
    cases: list[CaseResult]
    """The result of each case, in the order of the suite file."""

    @property
    def exit_status(self) -> int:
        if self.counts["error"]:
            return 2
        if self.counts["failed"]:
            return 1
        if self.counts["inconclusive"]:
            return 3
        return 0


@dataclass(frozen=True)
class _CaseRun:
    """One replay of a case, and its score."""

    case: Case
    score: ScoreResult
    worker: WorkerResult | None = None  # None if the replay did not run to its end
    stderr: str = ""
    seconds: float = 0.0
    was_updated: bool = False


class SuiteRunner:
    """Runs cases from one suite file, each in a process of its own.

    Args:
        path: The suite file.
        cases: All of the file's cases. An updated tape must pass every case that uses it, selected or not.
        context: Where settings and keys come from.
        model: A model to run the cases on. Without one, they run offline.
        update: Whether to record the failing cases again, with live calls.
    """

    def __init__(
        self, path: Path, cases: Sequence[Case], context: ReplayContext, model: str | None, update: bool
    ) -> None:
        self._path = path
        self._all_cases = cases
        self._context = context
        self._model = model
        self._update = update
        self._stop_workers = threading.Event()
        self._evaluators: dict[str, Evaluator] = {}
        self._config = context.config()
        self._scrubber = Scrubber(
            secrets_in_environment(context.environment), Redactor.from_settings(self._config.redact)
        )

    def check_runnable(self, cases: Sequence[Case]) -> None:
        """Raise PlayheadError if a case lacks a command, a tape or an evaluator that it needs."""
        self._create_evaluators(cases, journal=None)
        for case in cases:
            if not (case.command or self._model):
                raise PlayheadError(
                    f'{self._path}: {case.name} has no command. Add one, as in command = ["python", "agent.py"].'
                )
            tape = self._tape_path(case)
            if not (tape.is_file() or self._update):
                raise PlayheadError(
                    f"{self._path}: there is no tape {tape}. Correct the path, or record it with --update."
                )

    def run(self, cases: Sequence[Case], jobs: int, on_result: Callable[[CaseResult], None]) -> SuiteReport:
        """Run the cases, `jobs` at a time, and call `on_result` as each gets its final result."""

        def report_if_final(run: _CaseRun) -> None:
            if not self._needs_update(run):
                on_result(self._to_result(run))

        runs = self._run_batch(cases, self._test, jobs, report_if_final)

        # Cases may share a tape, so tapes are recorded only after all cases were replayed, and one tape at a time.
        outdated = [run.case for run in runs if self._needs_update(run)]
        updates = iter(self._run_batch(outdated, self._update_tape, 1, lambda run: on_result(self._to_result(run))))
        final_runs = [next(updates) if self._needs_update(run) else run for run in runs]

        results = [self._to_result(run) for run in final_runs]
        statuses = [result.result for result in results]
        counted: tuple[CaseStatus, ...] = ("passed", "updated", "failed", "inconclusive", "error")
        return SuiteReport(str(self._path), {status: statuses.count(status) for status in counted}, results)

    def _run_batch(
        self,
        cases: Sequence[Case],
        run_case: Callable[[Case], Coroutine[None, None, _CaseRun]],
        jobs: int,
        on_run: Callable[[_CaseRun], None],
    ) -> list[_CaseRun]:
        self._stop_workers.clear()

        async def stop_workers() -> None:
            self._stop_workers.set()
            for evaluator in self._evaluators.values():
                await evaluator.close()

        with self._open_journal(cases) as journal:
            self._evaluators = self._create_evaluators(cases, journal)
            return run_batch(cases, run_case, concurrency=jobs, on_result=on_run, cleanup=stop_workers)

    def _evaluator_names(self, cases: Sequence[Case]) -> list[str]:
        """List the evaluators that running these cases may need."""
        if self._update:
            tapes = {self._tape_path(case) for case in cases}
            cases = [case for case in self._all_cases if self._tape_path(case) in tapes]
        return list(dict.fromkeys(name for case in cases for name in case.evaluators))

    def _create_evaluators(self, cases: Sequence[Case], journal: Sink | None) -> dict[str, Evaluator]:
        names = self._evaluator_names(cases)
        if not names:
            return {}
        config = live_config(self._context)
        return {name: create_evaluator(name, config, self._context.environment, journal) for name in names}

    def _open_journal(self, cases: Sequence[Case]) -> contextlib.AbstractContextManager[Sink | None]:
        """Open the journal only for a judge's calls, since an offline suite otherwise writes nothing to the home."""
        if any(self._config.evaluators[name].judge for name in self._evaluator_names(cases)):
            return JournalWriter(self._context.home, self._config.journal.max_bytes)
        return contextlib.nullcontext()

    def _needs_update(self, run: _CaseRun) -> bool:
        return self._update and run.score.outcome is Outcome.FAILED

    async def _test(self, case: Case) -> _CaseRun:
        if not self._tape_path(case).is_file():  # --update will record it
            return _CaseRun(case, ScoreResult(Outcome.FAILED))
        options = self._replay_options(case)
        if not case.evaluators:
            return await self._replay(case, options, lambda worker: _score_replay(case, worker))

        async def score(worker: WorkerResult) -> ScoreResult:
            return await self._add_evaluations(await _score_replay(case, worker), [case], worker, saved)

        with tempfile.TemporaryDirectory(prefix="playhead-") as folder:
            saved = Path(folder, "tape.jsonl")
            return await self._replay(case, options, score, saved)

    async def _add_evaluations(
        self, checked: ScoreResult, cases: Sequence[Case], worker: WorkerResult, saved: Path
    ) -> ScoreResult:
        """Apply the cases' evaluators to the replay in `saved`. One that has failed its checks is not worth a judge."""
        names = dict.fromkeys(name for case in cases for name in case.evaluators)
        if not names or not checked.passed:
            return checked
        try:
            sample = await asyncio.to_thread(self._read_sample, saved, self._tape_path(cases[0]), worker)
        except PlayheadError as error:
            return ScoreResult.inconclusive(f"the replay could not be evaluated: {error}")
        results = [_as_check(name, await self._evaluators[name].score(sample)) for name in names]
        return ScoreResult.combine(results)

    def _read_sample(self, saved: Path, tape: Path, worker: WorkerResult) -> Sample:
        source = read_tape(tape) if tape.is_file() else None
        sample = Sample.of(read_tape(saved), self._config, source=source)
        return dataclasses.replace(sample, replay=to_public_replay(worker))

    async def _update_tape(self, case: Case) -> _CaseRun:
        """Record a case again. The new tape replaces the old one only if it passes every case that uses it."""
        tape = self._tape_path(case)
        others = [other for other in self._all_cases if other is not case and self._tape_path(other) == tape]
        if others:  # one of them may just have updated the tape
            run = await self._test(case)
            if run.score.passed:
                return dataclasses.replace(run, was_updated=True)

        options = self._replay_options(case)
        options = replace(options, live_from=1, mocks=options.mocks.for_recording())

        async def score(worker: WorkerResult) -> ScoreResult:
            checked = await _score_draft([case, *others], worker, draft)
            return await self._add_evaluations(checked, [case, *others], worker, draft)

        with tempfile.TemporaryDirectory(prefix="playhead-") as folder:
            draft = Path(folder, "tape.jsonl")
            run = await self._replay(case, options, score, draft)
            if not run.score.passed:
                reasons = (*run.score.reasons, "the new recording did not pass, so the tape was not replaced")
                return dataclasses.replace(run, score=ScoreResult(run.score.outcome, reasons))
            tape.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(tape) as file:
                file.write(draft.read_bytes())
        return dataclasses.replace(run, was_updated=True)

    async def _replay(
        self,
        case: Case,
        options: ReplayOptions,
        score: Callable[[WorkerResult], Awaitable[ScoreResult]],
        save_to: Path | None = None,
    ) -> _CaseRun:
        started = time.monotonic()
        try:
            worker = await asyncio.to_thread(self._run_worker, case, options, save_to)
        except WorkerTimeoutError as error:
            run = _CaseRun(case, ScoreResult.failed(str(error)), stderr=error.stderr)
        except PlayheadError as error:
            run = _CaseRun(case, ScoreResult.error(str(error)))
        else:
            run = _CaseRun(case, await score(worker), worker, worker.stderr)
        return dataclasses.replace(run, seconds=round(time.monotonic() - started, 3))

    def _run_worker(self, case: Case, options: ReplayOptions, save_to: Path | None) -> WorkerResult:
        context = self._context
        tape = self._tape_path(case)
        request = WorkerRequest(
            tape=str(tape) if tape.is_file() else None,
            options=options,
            config_file=str(context.config_file.absolute()) if context.config_file else None,
            upstreams=dict(context.upstreams),
            save=str(save_to) if save_to else None,
            is_for_tests=True,
        )
        folder = self._path.parent / (case.cwd or "")
        environment = {**context.environment, "PLAYHEAD_HOME": str(context.home.path.absolute()), **case.env}
        timeout = case.timeout_seconds or _DEFAULT_TIMEOUT_SECONDS
        return replay_in_worker(request, folder, environment, timeout, self._stop_workers)

    def _tape_path(self, case: Case) -> Path:
        return (self._path.parent / case.tape).resolve()

    def _replay_options(self, case: Case) -> ReplayOptions:
        return ReplayOptions(
            command=case.command,
            model=self._model,
            mocks=mocks_from(case.mocks, self._path.parent),
            ignore=case.ignore,
            ignore_paths=case.ignore_paths,
            via=case.via if case.command else (),
            allow_tools=case.allow_tools,
            sandbox=bool(case.sandbox and case.command),
            allow_network=allowed_hosts(case.allow_network),
            allow_unverified=bool(case.allow_unverified),
            caller="suite",
        )

    def _to_result(self, run: _CaseRun) -> CaseResult:
        result = CaseResult(
            name=run.case.name or "",
            tape=os.fsencode(run.case.tape).decode("utf-8", "replace"),
            result="updated" if run.was_updated else _STATUSES[run.score.outcome],
            failures=list(run.score.reasons),
            seconds=run.seconds,
            stderr=self._tail(run.stderr),
        )
        if run.worker is None:
            return result
        stdout = self._tail(run.worker.stdout)
        return replace(result, warnings=run.worker.warnings, stdout=stdout, replay=run.worker.report)

    def _tail(self, output: str) -> str:
        # Scrub more than is kept: a secret that was cut in two would no longer be recognized.
        scrubbed = self._scrubber.scrub_text(output[-10 * _MAX_OUTPUT_CHARACTERS :])
        return scrubbed[-_MAX_OUTPUT_CHARACTERS:]


async def _score_replay(case: Case, worker: WorkerResult) -> ScoreResult:
    """Score a case by its replay's verdict, its mocks and its checks."""
    report = worker.report
    if report.verdict == "inconclusive":
        return ScoreResult.inconclusive(report.reason)

    results = []
    is_offline = report.basis == "requests"
    if report.verdict == "different" and (case.must_match or is_offline):
        results.append(ScoreResult.failed(report.reason))
    if report.cause == "new" and case.exit_code is None:
        results.append(ScoreResult.failed(f"a new failure: {report.cause_message}"))
    results += [ScoreResult.failed(f"the mock of {name} never fired") for name in report.unfired_mocks]
    results.append(await CaseScorer(case).score(_to_sample(worker)))
    return ScoreResult.combine(results)


async def _score_draft(cases: Sequence[Case], worker: WorkerResult, draft: Path) -> ScoreResult:
    """Score a new recording as the tape of these cases. It is free to differ from the old tape."""
    report = worker.report
    if report.verdict == "inconclusive":
        return ScoreResult.inconclusive(report.reason)
    if not draft.exists():
        return ScoreResult.failed("the command made no call that could be recorded")

    results = []
    expected_codes = {0, report.recorded_exit_code, *(case.exit_code for case in cases)}
    if report.exit_code not in expected_codes:
        results.append(ScoreResult.failed(f"the command exited with {report.exit_code}"))
    sample = _to_sample(worker)
    results += [await CaseScorer(case).score(sample) for case in cases]
    return ScoreResult.combine(results)


def _as_check(name: str, result: ScoreResult) -> ScoreResult:
    """Say what an evaluator's result means for a case. Only a sure pass lets it pass."""
    if result.passed and not result.unsure:
        return ScoreResult(Outcome.PASSED)
    if result.passed:
        return ScoreResult.inconclusive(f"{name} is unsure of its pass: {result.note}".removesuffix(": "))
    if result.passed is False:
        return ScoreResult.failed(f"{name} failed: {result.note}".removesuffix(": "))
    return ScoreResult.inconclusive(result.explain_no_verdict(name))


def _to_sample(worker: WorkerResult) -> Sample:
    replay = to_public_replay(worker)
    return Sample(answer=replace_surrogates(replay.text).encode(), replay=replay)

"""Carries out `playhead why RUN`: the free answer, and then the judge, the proof or the fix that the flags ask for."""

import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from playhead.cli.compare import parse_check
from playhead.cli.inputs import open_store
from playhead.cli.options import ReplayFlags, SettingsFlags
from playhead.cli.signals import resumable
from playhead.cli.staging import send_recorded
from playhead.cli.why_flags import WhyFlags
from playhead.evals.why.fix import MAX_SIMILAR_RUNS, FixOptions, FixTrial, is_change
from playhead.evals.why.fix_report import FixReport
from playhead.evals.why.fix_tape import FixTest
from playhead.evals.why.proof import Proof, ProofOptions, Prover
from playhead.evals.why.report import WhyEstimate, WhyReport
from playhead.evals.why.runner import ScoringOptions
from playhead.evals.why.suspects import SuspectFinder, add_opinion
from playhead.formats.files import check_writable
from playhead.formats.recording import Recording
from playhead.recorder.interventions import record_explanation
from playhead.render.fix_text import format_fix_estimate, format_fix_report
from playhead.render.terminal import print_json, print_message, print_result, print_warning, status_line
from playhead.render.why_text import format_explanation, format_judge_estimate, format_proof_estimate
from playhead.replay.options import RECORDED, ReplayContext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.why import Evidence, Explanation
from playhead.store.read import get_recordings, get_run
from playhead.store.tool_examples import find_tool_examples
from playhead.store.versions import get_playable
from playhead.store.why import explain_run, find_similar_passing_runs


class Inquiry:
    """One `playhead why` about one run. Creating it checks the flags and reads the store, and sends nothing."""

    def __init__(
        self, run_id: str, flags: WhyFlags, changes: ReplayFlags, command: Sequence[str], settings: SettingsFlags
    ) -> None:
        self._flags = flags
        self._options = changes.replay_options(
            model=flags.model or RECORDED,
            command=tuple(command),
            via=tuple(flags.via or ()),
            allow_tools=tuple(flags.allow_tool or ()),
            sandbox=flags.sandbox,
            allow_network=tuple(flags.allow_network or ()),
            allow_unverified=flags.allow_unverified,
        )
        self._is_fix = is_change(self._options)
        self.is_paid = bool(flags.judge or flags.prove or self._is_fix)
        self._check_flags(has_replay_flags=bool(command) or changes != ReplayFlags())
        self._check = parse_check(flags.check)
        self._budget = flags.budget
        self._context = settings.replay_context()

        self._recording = Recording(run_id)
        self._similar: list[Recording] = []
        with open_store() as store:
            self._answer = store.read(explain_run, run_id)
            if not self.is_paid:
                return
            self._step_count = store.read(get_run, run_id).step_count
            self._recording = store.read(get_playable, run_id)
            if self._is_fix:
                similar_ids = store.read(find_similar_passing_runs, run_id, MAX_SIMILAR_RUNS)
                self._similar = [store.read(get_playable, similar) for similar in similar_ids]
            if "tools" in self._options.simulate:
                examples = store.read(find_tool_examples, [self._recording])
                self._context = dataclasses.replace(self._context, other_runs=examples)

    def _check_flags(self, has_replay_flags: bool) -> None:
        """Refuse flags that would have no effect, or that do not go together."""
        flags = self._flags
        if flags.prove and self._is_fix:
            raise PlayheadError(
                "--prove replays the run unchanged, so it takes no --model, --system, --replace, --describe or --set. "
                "Prove the cause first. Then try the change without --prove."
            )
        if flags.suite and not self._is_fix:
            raise PlayheadError("--suite saves a fix as a test. Give the fix with --replace, --describe or --model.")
        if flags.suite:
            check_writable(flags.suite)
        if flags.prove or self._is_fix:
            return
        if has_replay_flags or flags.check or flags.evaluator or flags.model:
            raise PlayheadError(
                "--check, --evaluator, --mock, --simulate and a command are for replays. Add --prove, or give a change "
                "to try with --replace, --system, --describe or --model."
            )
        if flags.dry_run and not flags.judge:
            raise PlayheadError("--dry-run has nothing to estimate, since only --judge, --prove and a fix cost money.")

    def print_estimate(self, as_json: bool) -> None:
        """Print what the judge and the replays would cost."""
        estimate = self._estimate()
        if as_json:
            print_json(estimate)
            return
        print_result(self._format_estimate(estimate))
        print_result("This was a dry run, so nothing was sent.")

    def run(self, context: ReplayContext, as_json: bool) -> int:
        """Get the answer and print it. Return the exit code. `context` says where to record."""
        self._context = dataclasses.replace(context, other_runs=self._context.other_runs)
        if estimate_text := self._format_estimate(self._estimate()):
            print_message(estimate_text)

        proof = None
        fix = None
        with resumable():
            if self._flags.judge:
                self._ask_judge(self._flags.judge)
            if self._flags.prove:
                proof = self._prove()
            if self._is_fix:
                trial = self._prepare_fix()
                with status_line() as show:
                    fix = trial.run(lambda progress: show(progress.text))

        if as_json:
            print_json(WhyReport.of(self._answer, proof, fix) if proof or fix else self._answer)
        elif fix:
            print_result(format_fix_report(fix, offer_test=not self._flags.suite))
        else:
            print_result(format_explanation(self._answer, proof))

        if fix is None:
            return 0 if self._answer.names_a_cause else 3
        if self._flags.suite:
            self._save_test(fix, self._flags.suite)
            trial.finish()
        return fix.exit_status

    def _estimate(self) -> WhyEstimate:
        """Prepare every part and estimate it, so that a refusal comes before any money is spent."""
        judge_estimate = None
        if self._flags.judge:
            finder = SuspectFinder(self._recording, self._flags.judge, self._context, self._budget)
            finder.check_budget()
            judge_estimate = finder.estimate()
        if self._flags.prove:
            prover = self._prepare_proof()
            proof_estimate = prover.estimate()
            prover.check_budget(proof_estimate)
            _print_warnings(prover.warnings)
            return WhyEstimate(judge=judge_estimate, proof=proof_estimate)
        if self._is_fix:
            trial = self._prepare_fix()
            fix_estimate = trial.estimate()
            trial.check_budget(fix_estimate)
            _print_warnings(trial.warnings)
            return WhyEstimate(judge=judge_estimate, fix=fix_estimate)
        return WhyEstimate(judge=judge_estimate)

    def _format_estimate(self, estimate: WhyEstimate) -> str:
        lines = []
        if estimate.judge:
            lines.append(format_judge_estimate(estimate.judge))
        if estimate.proof:
            lines.append(format_proof_estimate(estimate.proof, self._budget))
        if estimate.fix:
            lines.append(format_fix_estimate(estimate.fix, self._budget))
        return "\n".join(lines)

    def _scoring_options(self) -> dict[str, Any]:
        options = ScoringOptions(
            check=self._check,
            evaluators=list(dict.fromkeys(self._flags.evaluator or ())),
            budget=self._budget,
            jobs=self._flags.jobs or ScoringOptions.jobs,
            fresh=self._flags.fresh,
            timeout_seconds=self._flags.timeout,
            read_runs=_read_runs,
        )
        return dataclasses.asdict(options)

    def _prepare_proof(self) -> Prover:
        options = ProofOptions(**self._scoring_options(), max_replays=self._flags.max_replays)
        return Prover(self._recording, self._options, options, self._context, self._answer.suspects)

    def _prepare_fix(self) -> FixTrial:
        options = FixOptions(**self._scoring_options(), tries=self._flags.tries)
        return FixTrial(self._recording, self._answer, self._options, self._similar, options, self._context)

    def _ask_judge(self, model: str) -> None:
        finder = SuspectFinder(self._recording, model, self._context, self._budget)
        opinion = finder.ask()
        if opinion.failure:
            print_warning(f"the judge gave no opinion: {opinion.failure}")
        if opinion.explanation.basis:
            self._store(opinion.explanation)
        self._answer = add_opinion(self._answer, opinion.explanation)
        if self._budget is not None:
            self._budget -= opinion.cost_usd or finder.estimate().cost_usd or 0

    def _prove(self) -> Proof:
        with status_line() as show:
            proof = self._prepare_proof().run(lambda progress: show(progress.text))
        if proof.outcome == "unfinished":
            self._answer = _add_unfinished_proof(self._answer, proof.explanation)
            return proof
        self._store(proof.explanation)
        with open_store() as store:
            stored = store.read(explain_run, self._recording.run)
        # The store has no use for the proof of a run that only this command's --check fails.
        self._answer = stored if stored.basis == "replay" else proof.explanation
        return proof

    def _store(self, explanation: Explanation) -> None:
        record_explanation(self._context.home, explanation, self._step_count, self._context.config().redact)
        send_recorded(self._context)

    def _save_test(self, fix: FixReport, suite: Path) -> None:
        if fix.test is None:
            print_warning(f"{suite} was not changed, because the fix did harm or no replay passed with it.")
            return
        send_recorded(self._context)
        with open_store() as store:
            replay = store.read(get_playable, fix.test.run)
        test = FixTest(fix, replay, self._recording, self._options, self._context)
        tape = test.save(suite)
        print_message(f"Saved {tape}, and added it to {suite}. Run it with: playhead test {shlex.quote(str(suite))}")
        for note in test.notes:
            print_message(note)


def _read_runs(run_ids: Sequence[str]) -> dict[str, Recording]:
    with open_store() as store:
        return store.read(get_recordings, run_ids, verify=False)


def _add_unfinished_proof(answer: Explanation, unfinished: Explanation) -> Explanation:
    """Keep an answer that names a cause, and add why the replays did not prove it."""
    if not answer.names_a_cause:
        return unfinished
    obstacle = Evidence(basis="replay", text=unfinished.summary)
    return replace(answer, evidence=(*answer.evidence, obstacle, *unfinished.evidence), advice=unfinished.advice)


def _print_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        print_warning(warning)

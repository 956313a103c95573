"""Follows each tool call from the response that asks for it to its result, and raises the findings about it.

A result can be seen twice: in the tool's own traffic, if that is recorded, and in the next request to the model. It is
counted once, whichever comes first.

- `tool_error` is recovered when the same tool works in a later turn, with any arguments, or when another tool makes up
  for it. See `workarounds`. A shell can do anything, so for a shell tool the same command must succeed.
- `bad_arguments` is recovered when a well-formed call of the tool works, or when the same call works and had only a
  type wrong.
- `unknown_tool` is recovered when the nearest offered tool works, or when any tool works if no offered tool has a
  similar name.
- `unanswered_call`, for a call that the next request skips, is recovered when the same call gets a result.
- `repeated_side_effect` is recovered at once if the first call had failed by something other than a timeout.
"""

from collections import defaultdict
from datetime import datetime
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.digests import (
    finding_signature,
    mask_ids,
    mask_values,
    normalize_error,
    quotable_values,
    short_hash,
)
from playhead.analysis.findings.commands import TrackedCommand, pair_commands, track_commands
from playhead.analysis.findings.log import INSTANT, FindingLog, Key, KeyKind
from playhead.analysis.findings.loops import LatestResult, LoopEntry, LoopHistory, check_for_loop
from playhead.analysis.findings.pending_calls import TrackedCall, unanswered_finding
from playhead.analysis.findings.workarounds import Workarounds, find_purpose
from playhead.analysis.formatting import format_call, shorten
from playhead.analysis.pairing import ToolAttempt
from playhead.analysis.reading.tool_calls import describe_http_failure
from playhead.analysis.reading.tool_errors import CalledTool, classify_tool_error, may_have_succeeded, read_outcome
from playhead.analysis.reading.tool_results import CODE_TOOL, has_final_answer_code
from playhead.analysis.shell.commands import find_followed_job, find_searches, is_shell_tool
from playhead.schemas import jsontext
from playhead.schemas.messages import ToolResultPart
from playhead.schemas.readings import CommandFact, Reading, ResultFact, StepFinding, late_step_id, tool_step_id
from playhead.schemas.runs import Finding
from playhead.schemas.steps import Step, ToolUse


class ToolCounts(Struct):
    """How the calls of one tool went in one run."""

    calls: int = 0
    malformed: int = 0
    returned: int = 0
    failed: int = 0
    recovered: int = 0


class _BackgroundJob(NamedTuple):
    """The commands that outlived a call. They end in a later call that asks about them, or in a client's notice."""

    call: TrackedCall
    commands: tuple[TrackedCommand, ...]


class ToolCalls:
    """Tracks the tool calls of one run. Give it each response, each request, and each exchange of a tool's traffic."""

    def __init__(self, log: FindingLog) -> None:
        self.counts: defaultdict[str, ToolCounts] = defaultdict(ToolCounts)  # by tool name
        self.counted_steps: defaultdict[str, list[str]] = defaultdict(list)  # the counts that each tool step is in
        self.total = 0
        self.workarounds = Workarounds(log)
        self._log = log
        self._tools_that_ran: set[str] = set()  # these are real tools, and not a way for the model to answer
        self._side_effect_calls: dict[str, TrackedCall] = {}  # the latest call with each digest
        self._wire_calls: dict[str, TrackedCall] = {}  # the calls whose traffic was seen, by tool step
        self._wire_steps: dict[str, str] = {}  # the tool steps of such calls that a request will report in text
        self._jobs: dict[str, _BackgroundJob] = {}  # by id

    # A response asks for calls

    def on_response(self, reading: Reading) -> list[TrackedCall]:
        """Start tracking the calls in a model's response, and return them."""
        step = reading.step
        facts = reading.facts
        calls = [
            _new_call(tool_step_id(step.id, position), call.name, call.arguments, step.started_at)
            for position, call in enumerate(step.tool_calls)
        ]
        for note in facts.notes:
            if note.call is not None:
                self._report_malformed(calls[note.call], note)
        for call in calls:
            self._count(call)
        self._accept_answers(reading, calls)
        for position in facts.endings:
            if _is_usable(calls[position]):
                calls[position].is_ending = True
                calls[position].expects_result = False
        for position in facts.side_effects:
            if not calls[position].is_malformed:
                self._check_side_effects(calls[position])
        return calls

    def _accept_answers(self, reading: Reading, calls: list[TrackedCall]) -> None:
        """Count a well-formed answer as a success now, because no result will follow it."""
        step = reading.step
        facts = reading.facts
        for position in facts.answers:
            if _is_usable(calls[position]):
                self._record_success(calls[position])
        if facts.answers:
            for call in calls:
                call.expects_result = False  # frameworks skip the other calls in a response with an answer
        if facts.may_answer and len(calls) == 1 and calls[0].name not in self._tools_that_ran:
            [call] = calls
            call.may_be_answer = True
            if self.counts[call.name].malformed and not call.is_malformed:  # the model has corrected its answer
                self._record_success(call)
        if not calls and has_final_answer_code(step.text):
            self._record_success(_new_call(step.id, CODE_TOOL, None, step.started_at))

    def _report_malformed(self, call: TrackedCall, note: StepFinding) -> None:
        call.is_malformed = True
        call.is_coercible = note.coercible
        if note.meant:
            call.replacement_keys = ((KeyKind.TOOL, note.meant),)
        elif note.kind == "unknown_tool":
            call.replacement_keys = ((KeyKind.ANY_TOOL,),)
        finding = Finding(
            kind=note.kind,
            class_=note.class_,
            step=call.step,
            tool=call.name,
            message=note.message,
            evidence=note.evidence,
            signature=finding_signature(note.kind, call.name, note.pattern),
        )
        keys = [(KeyKind.TOOL, call.name), (KeyKind.COERCED_CALL, call.step), *call.replacement_keys]
        # Date the finding just after its request, so that another call in the same response cannot recover it.
        self._log.add(finding, call.requested_at + INSTANT, keys)

    def _check_side_effects(self, call: TrackedCall) -> None:
        """Report a call to a tool with side effects if the same call has run before."""
        call.has_side_effects = True
        earlier = self._side_effect_calls.get(call.digest)
        self._side_effect_calls[call.digest] = call
        if not earlier:
            return
        # A call in a response that the agent threw away never ran.
        if earlier.has_returned or earlier.was_on_wire or earlier.requested_at == call.requested_at:
            self._log.add(_repeated_side_effect_finding(call, earlier.error), call.requested_at)

    # A request reports results

    def on_request(
        self, reading: Reading, parent_calls: list[TrackedCall], history: LoopHistory, conversation: str
    ) -> LoopHistory:
        """Record the results that a request reports, and return `history` extended by them."""
        step = reading.step
        facts = reading.facts
        seen_in_turn = set()  # the same call twice in one turn is no loop
        for position, result in enumerate(facts.results):
            if result.call is None:
                call = self._unrequested_call(late_step_id(step.id, position), result, step)
            elif result.call < len(parent_calls):
                call = parent_calls[result.call]
            else:
                continue
            # A second branch repeats the results, which changes nothing.
            # After the tool's own traffic, though, the request may show that the agent could not use the result.
            if not call.has_returned or call.was_on_wire:
                self._record_result(call, result, step.started_at)
            if not call.is_malformed and (result.error or not facts.spoken_to):
                self._tools_that_ran.add(call.name)
            has_outcome = result.text is not None and not result.is_waiting
            if has_outcome and (call.digest, result.digest) not in seen_in_turn:
                seen_in_turn.add((call.digest, result.digest))
                history = history.extended(_loop_entry(call, result), facts.loop_count)
                text = result.error or result.text or ""
                latest = LatestResult(history, conversation, call.step, step.started_at, text, facts.loop_count)
                check_for_loop(self._log, latest)

        for job_id, fact in facts.ended_jobs.items():
            if job := self._jobs.pop(job_id, None):
                self._end_job(job, fact, step.started_at)
        for position in facts.skipped:
            if position < len(parent_calls):
                self._report_skipped(parent_calls[position], step.started_at)
        if facts.complaint:
            return self._report_parse_error(reading, facts.complaint, history, conversation)
        return history

    def expect_text_result(self, attempt: ToolAttempt) -> None:
        """Note that the next request reports in text a call whose traffic was seen, so that it is counted once."""
        self._wire_steps[attempt.text_step or ""] = attempt.step

    def _unrequested_call(self, step_id: str, result: ResultFact, request: Step) -> TrackedCall:
        """Return the call for a result that no response asked for. If the call's traffic was seen, the call uses the
        traffic's step.
        """
        wire_step = self._wire_steps.pop(step_id, None)
        if wire_step in self._wire_calls:
            return self._wire_calls[wire_step]
        call = _new_call(wire_step or step_id, result.name or "", result.arguments, request.started_at - INSTANT)
        self._count(call)
        if wire_step:
            call.was_on_wire = True
            self._wire_calls[wire_step] = call
        return call

    def _report_skipped(self, call: TrackedCall, time: datetime) -> None:
        key = (KeyKind.TOOL_STEP, call.step)
        if not call.expects_result or call.has_returned or self._log.first_open(key):
            return
        message = f"{call.text} was never answered: the next request leaves out its result"
        self._log.add(unanswered_finding(call, message), time, [key, (KeyKind.CALL, call.digest)])

    def _report_parse_error(self, reading: Reading, error: str, history: LoopHistory, conversation: str) -> LoopHistory:
        step = reading.step
        loop_count = reading.facts.loop_count
        signature = finding_signature("bad_arguments", None, normalize_error(error[:60]))
        finding = Finding(
            kind="bad_arguments",
            class_="strategy",
            step=step.parent,
            message=f"the agent could not parse this response as a tool call: {shorten(error, 200)}",
            evidence=error,
            signature=signature,
        )
        self._log.add(finding, step.started_at, [(KeyKind.ANY_TOOL,)])
        entry = LoopEntry(action="", outcome=signature, name="", text="parsing the response", error=signature)
        history = history.extended(entry, loop_count)
        check_for_loop(self._log, LatestResult(history, conversation, step.id, step.started_at, error, loop_count))
        return history

    # A tool's own traffic

    def on_traffic(self, attempt: ToolAttempt, reading: Reading, requested: list[TrackedCall]) -> TrackedCall:
        """Record a tool's exchange that has ended. `requested` are the calls of the response that asked for it."""
        step = reading.step
        if attempt.step not in self._wire_calls:
            self._wire_calls[attempt.step] = self._call_for_attempt(attempt, step, requested)
        call = self._wire_calls[attempt.step]
        call.was_on_wire = True
        wire = reading.facts.wire
        if wire and wire.side_effects and not call.has_side_effects:
            self._check_side_effects(call)

        if result := _traffic_result(attempt, step):
            self._tools_that_ran.add(call.name)
            self._record_result(call, result, step.ended_at)
        elif step.error and (call.is_ending or not requested):  # `PendingCalls` reports the other calls
            finding = unanswered_finding(call, f"{call.text} never returned", step.error.message)
            self._log.add(finding, step.ended_at, [(KeyKind.TOOL, call.name)])
        return call

    def _call_for_attempt(self, attempt: ToolAttempt, step: Step, requested: list[TrackedCall]) -> TrackedCall:
        if attempt.position is None or attempt.position >= len(requested):
            tool = step.tool or ToolUse(name="")
            call = _new_call(attempt.step, tool.name, tool.arguments, step.started_at)
            self._count(call)
            return call
        first = requested[attempt.position]
        if not attempt.retry_of:
            return first
        retry = TrackedCall(
            attempt.step, first.name, first.digest, first.text, first.values, step.started_at, first.purpose
        )
        retry.commands = first.commands
        self._count(retry)
        if first.has_side_effects:
            self._check_side_effects(retry)
        return retry

    # Outcomes

    def _count(self, call: TrackedCall) -> None:
        self.total += 1
        self.counts[call.name].calls += 1
        self.counted_steps[call.step].append("calls")
        if call.is_malformed:
            self.counts[call.name].malformed += 1
            self.counted_steps[call.step].append("malformed")

    def _record_result(self, call: TrackedCall, result: ResultFact, time: datetime) -> None:
        """Record a call's result. A second report of it counts only if it is the first to show an error."""
        is_first_report = not call.has_returned
        if is_first_report:
            call.has_returned = True
            self.counts[call.name].returned += 1
            self.counted_steps[call.step].append("returned")
            self._log.recover((KeyKind.CALL, call.digest), call.step)
            self._follow_jobs(call, result)
        if result.error:
            if not call.error:
                self._record_failure(call, result, result.error, time)
        elif is_first_report and result.text is not None and _is_usable(call):
            self._record_success(call)
        if is_first_report and result.text is not None:
            self._recover_commands(call, result)

    def _follow_jobs(self, call: TrackedCall, result: ResultFact) -> None:
        """Remember the commands that a call leaves running. If it shows the end of a job, give it those commands."""
        started: defaultdict[str, list[TrackedCommand]] = defaultdict(list)
        for command, fact in pair_commands(call.commands, result):
            if fact.running_job:
                started[fact.running_job].append(command)
        for job_id, commands in started.items():
            self._jobs[job_id] = _BackgroundJob(call, tuple(commands))

        shows_an_end = any(fact.running_job is None for fact in result.commands)
        if shows_an_end and not call.commands and (job := self._jobs.pop(call.followed_job, None)):
            call.commands = job.commands

    def _end_job(self, job: _BackgroundJob, fact: CommandFact, time: datetime) -> None:
        """Record a job's end on the call that started it, since no other call shows it."""
        result = ResultFact(error=fact.error, commands=(fact,))
        if not fact.error:
            self._recover_commands(job.call, result)
        elif not job.call.error:
            self._record_failure(job.call, result, fact.error, time)

    def _recover_commands(self, call: TrackedCall, result: ResultFact) -> None:
        for command, fact in pair_commands(call.commands, result):
            if fact.has_succeeded:
                self._count_recoveries(self._log.recover(command.key, call.step, call.requested_at))

    def _record_failure(self, call: TrackedCall, result: ResultFact, error: str, time: datetime) -> None:
        call.error = error
        self.counts[call.name].failed += 1
        self.counted_steps[call.step].append("failed")
        if call.commands and not call.is_malformed:
            for command, fact in pair_commands(call.commands, result):
                if fact.error:
                    self._log.add(_command_finding(call, result, command, fact.error), time, [command.key])
            return
        keys: list[Key] = []
        if call.name:
            keys = [(KeyKind.TOOL, call.name), *call.replacement_keys]
            keys += self.workarounds.failure_keys(call.name, call.purpose, error)
        self._log.add(_tool_error_finding(call, result, call.text, error), time, keys)

    def _record_success(self, call: TrackedCall) -> None:
        self._log.recover((KeyKind.COERCED_CALL, call.step), call.step)
        recovered = self._log.recover((KeyKind.TOOL, call.name), call.step, call.requested_at)
        recovered += self._log.recover((KeyKind.ANY_TOOL,), call.step, call.requested_at)
        recovered += self.workarounds.on_success(call.step, call.purpose, call.requested_at)
        self._count_recoveries(recovered)

    def _count_recoveries(self, recovered: list[Finding]) -> None:
        for finding in recovered:
            # A call with several failed commands has several findings, and counts once.
            if finding.kind == "tool_error" and "recovered" not in self.counted_steps[finding.step or ""]:
                self.counts[finding.tool or ""].recovered += 1
                self.counted_steps[finding.step or ""].append("recovered")


def _tool_error_finding(call: TrackedCall, result: ResultFact, subject: str, error: str) -> Finding:
    failed = "failed (a guess)" if result.guess else "failed"
    return Finding(
        kind="tool_error",
        class_="strategy" if call.is_malformed else classify_tool_error(error),
        step=call.step,
        tool=call.name or None,
        guess=result.guess,
        message=f"{subject} {failed}: {shorten(error, 200)}",
        evidence=(result.text or error).strip()[:1000],
        signature=finding_signature("tool_error", call.name, normalize_error(error, call.values)),
    )


def _command_finding(call: TrackedCall, result: ResultFact, command: TrackedCommand, error: str) -> Finding:
    """Report a failed command. It is grouped with the same error of the same program, whatever its arguments."""
    finding = _tool_error_finding(call, result, command.text, error)
    if result.commands:  # a command's output, such as a test's name, does not say whether trying again may work
        finding = replace(finding, class_="strategy")
    pattern = f"{command.program} {normalize_error(error)}"
    return replace(finding, signature=finding_signature("tool_error", call.name, pattern))


def _new_call(step: str, name: str, arguments: object, requested_at: datetime) -> TrackedCall:
    canonical_arguments = jsontext.canonical(arguments)
    call = TrackedCall(
        step=step,
        name=name,
        digest=short_hash(name, canonical_arguments),
        text=format_call(name, arguments),
        values=quotable_values(arguments),
        requested_at=requested_at,
        purpose=find_purpose(name, arguments, canonical_arguments),
        commands=track_commands(name, arguments),
        followed_job=find_followed_job(name, arguments),
    )
    if len(call.commands) == 1:  # its other arguments, such as a description, say less
        call.text = call.commands[0].text
    return call


def _is_usable(call: TrackedCall) -> bool:
    return call.is_coercible or not call.is_malformed


def _loop_entry(call: TrackedCall, result: ResultFact) -> LoopEntry:
    action = call.digest
    if call.commands:
        action = short_hash(*(command.digest for command in call.commands))
    entry = LoopEntry(action, result.outcome or result.digest, call.name, call.text)
    if not result.error:
        return entry
    error = short_hash(mask_ids(mask_values(result.error, call.values)))
    if call.commands:
        # One line of a long output may stay the same while the agent makes progress.
        error = short_hash(action, result.outcome if result.commands else error)
        failed = next(command for command, fact in pair_commands(call.commands, result) if fact.error)
        key = call.success_key if call.is_malformed else failed.key
        return entry._replace(error=error, text=failed.text, success_key=key)
    if call.name:
        return entry._replace(error=error, success_key=call.success_key)
    return entry._replace(error=error)


def _traffic_result(attempt: ToolAttempt, step: Step) -> ResultFact | None:
    """Return the result that a tool's exchange shows, or None if the exchange shows no result."""
    if step.tool and step.tool.state == "returned":
        error = step.error.message if step.error else None
        fact = ResultFact(text=step.tool.result)
        if is_shell_tool(step.tool.name):
            tool = CalledTool(step.tool.name, searches=find_searches(step.tool.name, step.tool.arguments))
            fact = read_outcome(ToolResultPart(None, step.tool.result or ""), tool)
        return replace(fact, text=step.tool.result, error=error, guess=step.tool.guess)
    if failure := describe_http_failure(step):
        return ResultFact(text=failure, error=failure)
    if attempt.retry_of and not step.tool and not step.error:  # a plain HTTP retry got through
        return ResultFact(text="")
    return None


def _repeated_side_effect_finding(call: TrackedCall, first_error: str | None) -> Finding:
    is_harmless = False
    evidence = call.text
    if first_error:
        is_harmless = not may_have_succeeded(first_error)
        evidence = f"the first call ended with: {first_error}"
    consequence = "; the first call had failed" if is_harmless else ", and may have acted twice"
    return Finding(
        kind="repeated_side_effect",
        class_="strategy",
        step=call.step,
        tool=call.name,
        recovered=is_harmless,
        guess=bool(first_error),
        message=f"{call.text} has side effects, but was called again with the same arguments{consequence}",
        evidence=evidence,
        signature=finding_signature("repeated_side_effect", call.name, ""),
    )

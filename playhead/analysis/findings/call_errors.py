"""Raises the findings about model calls and plain HTTP calls, and decides when the run has recovered from them.

- `provider_error`, `rate_limited` and `stream_cut` are recovered when a retry or a fallback succeeds. If the request
  was too long, any successful request that continues the same step also counts. In a sub-agent, a later success of the
  tool that started the sub-agent counts too.
- `truncated` and `failed_reply` are recovered when the request is sent again, or the model is told to go on, and the
  response is complete.
- `refusal` is recovered only when the same request is answered.
- `repeated_error` is raised when a call fails in the same way three times in a row (the `loop_count` setting). A
  route's attempts count whatever their errors are.
- `history_dropped`, and an agent's own `limit` on its steps, are never recovered.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from playhead.analysis.digests import finding_signature, normalize_error
from playhead.analysis.findings.log import FindingLog, Key, KeyKind
from playhead.analysis.formatting import format_error
from playhead.schemas.exchange import Fault
from playhead.schemas.readings import Reading, StepFinding
from playhead.schemas.routing import AttemptError
from playhead.schemas.runs import Finding
from playhead.schemas.steps import Step
from playhead.wire.errors import ErrorCode, classify_error, is_context_too_long, is_retryable

_FINDING_KINDS = {  # by the kind of fault; every other fault is a `provider_error`
    "rate_limited": "rate_limited",
    "queue_full": "rate_limited",
    "stream_cut": "stream_cut",
    "abandoned": "stream_cut",
    "interrupted": "stream_cut",
}
_UNUSABLE_RESPONSE_KINDS = ("truncated", "refusal", "failed_reply", "bad_arguments")
_MAX_ADVICE_PER_KIND = 6  # so that a prompt that differs on every call is not reported on every call


class RetryChain(NamedTuple):
    """A call and its retries so far."""

    first_step: str
    signature: str = ""  # of the latest failure
    failures: int = 0  # how many in a row had that signature

    @property
    def key(self) -> Key:
        return KeyKind.RETRY_CHAIN, self.first_step


class _Failure(NamedTuple):
    """A single finding for consecutive attempts that failed in the same way at the same target."""

    finding: Finding
    attempts: int


class CallErrors:
    """Adds the findings about calls to the log as the calls begin and end."""

    def __init__(self, log: FindingLog) -> None:
        self._log = log
        self._advice_given: dict[str, set[Hashable]] = {"heavy_prompt": set(), "limit": set()}

    def on_request(self, reading: Reading) -> None:
        """Add the findings that can be seen in the request alone, before the response arrives."""
        for note in reading.facts.notes:
            is_step_limit = note.kind == "limit" and note.class_ != "advice"
            if note.kind == "history_dropped" or is_step_limit:
                self._log.add(_to_finding(reading.step, note), reading.step.started_at)

    def on_failure(
        self, reading: Reading, retries: RetryChain, calling_tool: str | None, withdraw_keys: Sequence[Key]
    ) -> RetryChain:
        """Add the findings of a failed call, and return its updated chain.

        `calling_tool` is set if the call belongs to a sub-agent, and names the tool that started the sub-agent.
        """
        step = reading.step
        keys = [retries.key, *_same_request_keys(reading)]
        if calling_tool:
            keys.append((KeyKind.TOOL, calling_tool))
        if step.parent and is_context_too_long(step.error):
            keys.append((KeyKind.OVERSIZED_TURN, step.parent))

        *earlier, last = failures = _group_failures([*_failed_attempts(step), _final_failure(step)])
        for failure in earlier:
            self._log.add(failure.finding, step.ended_at, keys)
        self._log.add(last.finding, step.ended_at, keys, withdraw_keys)

        count_before = retries.failures if retries.signature == last.finding.signature else 0
        count = count_before + sum(failure.attempts for failure in failures)
        if count_before < reading.facts.loop_count <= count:
            finding = _repeated_error(step, last.finding, count, all_alike=not earlier)
            self._log.add(finding, step.ended_at, keys, withdraw_keys)
        return RetryChain(retries.first_step, last.finding.signature, count)

    def on_halt(self, step: Step, retries: RetryChain) -> None:
        """Add the attempts that had failed before a limit or a stop ended the call."""
        for failure in _group_failures(_failed_attempts(step)):
            self._log.add(failure.finding, step.ended_at, [retries.key])

    def on_response(self, reading: Reading, retries: RetryChain, conversation: str) -> None:
        """Mark the errors that a successful call resolves as recovered, and add the findings about its response."""
        step = reading.step
        self._log.recover(retries.key, step.id)
        for failure in _group_failures(_failed_attempts(step)):
            self._log.add(replace(failure.finding, recovered=True, recovered_by=step.id), step.ended_at)

        request_keys = _same_request_keys(reading)
        conversation_key = (KeyKind.CONVERSATION, conversation)
        notes = [note for note in reading.facts.notes if note.call is None]
        if not any(note.kind in _UNUSABLE_RESPONSE_KINDS for note in notes):
            if reading.facts.goes_on:
                self._log.recover(conversation_key, step.id)
            for key in (*request_keys, (KeyKind.OVERSIZED_TURN, step.parent)):
                self._log.recover(key, step.id, step.started_at)

        for note in notes:
            if note.kind == "refusal":
                self._log.add(_to_finding(step, note), step.ended_at, request_keys)
            elif note.kind in _UNUSABLE_RESPONSE_KINDS:
                self._log.add(_to_finding(step, note), step.ended_at, [*request_keys, conversation_key])
            elif note.kind == "cache_break" or self._claim_advice(step, note):
                self._log.add(_to_finding(step, note), step.ended_at)

    def _claim_advice(self, step: Step, note: StepFinding) -> bool:
        """Whether to report advice that would otherwise repeat on every call. This is True only the first time."""
        given = self._advice_given.get(note.kind)
        if given is None or note.class_ != "advice":
            return False
        advice = (step.version, note.pattern) if note.kind == "heavy_prompt" else note.pattern
        if advice in given or len(given) >= _MAX_ADVICE_PER_KIND:
            return False
        given.add(advice)
        return True


def _same_request_keys(reading: Reading) -> list[Key]:
    """Return the keys that match a repeat of this request, and a repeat of its last message with any history."""
    parent = reading.step.parent
    keys: list[Key] = [(KeyKind.REQUEST, parent, reading.facts.asked)]
    if parent:
        keys.append((KeyKind.TURN, parent, reading.facts.heard))
    return keys


def _failed_attempts(step: Step) -> list[Finding]:
    """Return a finding for each failed attempt of a route, except the failure that the call itself ended with."""
    if not step.route or not step.route.rule:
        return []
    attempts = step.attempts[:-1] if _ended_with_last_attempt(step) else step.attempts
    return [
        _error_finding(step, attempt.error, attempt.upstream, attempt.status, attempt.target)
        for attempt in attempts
        if attempt.error
    ]


def _final_failure(step: Step) -> Finding:
    if _ended_with_last_attempt(step):
        last = step.attempts[-1]
        assert last.error
        return _error_finding(step, last.error, last.upstream, last.status, last.target)
    assert step.error
    return _error_finding(step, step.error, step.upstream, step.status, target=None)


def _ended_with_last_attempt(step: Step) -> bool:
    """Whether a routed call's error is that of its last attempt, rather than something that came after it."""
    if not step.error or not step.route or not step.route.rule or not step.attempts:
        return False
    error = step.attempts[-1].error
    return error is not None and error.kind == step.error.kind


def _group_failures(findings: list[Finding]) -> list[_Failure]:
    failures = []
    for _, group in itertools.groupby(findings, lambda finding: (finding.target, finding.signature)):
        alike = list(group)
        finding = alike[-1]
        if finding.target:
            times = f" {len(alike)} times" if len(alike) > 1 else ""
            finding = replace(finding, message=f"'{finding.target}' failed{times}: {finding.message}")
        failures.append(_Failure(finding, len(alike)))
    return failures


def _error_finding(
    step: Step, error: Fault | AttemptError, upstream: str | None, status: int | None, target: str | None
) -> Finding:
    kind = _FINDING_KINDS.get(error.kind, "provider_error")
    is_fatal = classify_error(error) is ErrorCode.NO_CREDIT
    pattern = ""
    if status and status >= 300:
        is_fatal = is_fatal or not is_retryable(status)
        pattern = f"{status}, "
    if is_fatal or kind != "rate_limited":  # all temporary rate limits of an upstream are the same problem
        pattern += normalize_error(error.message)
    return Finding(
        kind=kind,
        class_="fatal" if is_fatal else "retryable",
        step=step.id,
        target=target or None,
        message=format_error(status, error.message),
        evidence=error.message,
        signature=finding_signature(kind, upstream, pattern),
    )


def _repeated_error(step: Step, last: Finding, count: int, all_alike: bool) -> Finding:
    failed = "failed in the same way" if all_alike else "failed"
    return replace(
        last,
        kind="repeated_error",
        message=f"the call {failed} {count} times in a row: {format_error(step.status, last.evidence)}",
        signature=finding_signature("repeated_error", None, last.signature),
    )


def _to_finding(step: Step, note: StepFinding) -> Finding:
    return Finding(
        kind=note.kind,
        class_=note.class_,
        step=step.id,
        guess=note.guess,
        message=note.message,
        evidence=note.evidence,
        signature=finding_signature(note.kind, step.module, note.pattern),
        cost_usd=note.cost_usd,
    )

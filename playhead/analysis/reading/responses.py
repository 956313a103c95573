"""Reads how a call ended: its response, its error, its finish reason, and the attempts that the proxy made."""

from msgspec.structs import replace

from playhead.analysis.formatting import format_list, shorten
from playhead.schemas.exchange import PROXY_FAULTS, Exchange, Fault, get_header
from playhead.schemas.jsontext import loads_or_none
from playhead.schemas.messages import Api, Message, RefusalPart
from playhead.schemas.readings import StepFinding
from playhead.schemas.routing import Attempt, AttemptError, Decision, StepRoute
from playhead.schemas.steps import Step
from playhead.wire.errors import parse_error_response
from playhead.wire.neutral import FINISH_BY_REASON, Finish, ModelResponse
from playhead.wire.providers.registry import detect_api, is_conversational
from playhead.wire.responses import parse_response

MAX_NAME_CHARS = 300  # of a model or a tool

_TIMEOUT_HEADERS = ("x-stainless-read-timeout", "x-stainless-timeout")  # in seconds
_MAX_PROBE_TOKENS = 2  # an output limit this low means a label or a health check, so truncation is expected
_MAX_ERROR_BODY_BYTES = 2000
_RETRYABLE_ERRORS = ("provider_error", "rate_limited")


def read_response(api: Api | None, exchange: Exchange) -> ModelResponse:
    """Parse an exchange's response. With no `api`, only its status is read."""
    response = exchange.response
    if response is None:
        return ModelResponse(complete=False)
    first_error_status = 300 if api else 400  # a redirect is an error only for a model call
    if response.status >= first_error_status:
        body = b"" if response.encoded else response.body
        return ModelResponse(error=parse_error_response(response.status, body))
    if not api:
        return ModelResponse(complete=exchange.fault is None)
    if response.clipped:
        return _unreadable("is over the size limit")
    if response.encoded:
        return _unreadable("could not be decompressed within the size limit")
    return parse_response(api, response.body)


def _unreadable(reason: str) -> ModelResponse:
    # The messages of faults go into stored signatures, so they must not be reworded.
    return ModelResponse(error=Fault("unreadable", f"the reply {reason}, so it was relayed but not read"))


def response_message(exchange: Exchange) -> Message | None:
    """Return what the model said, or None if the call is not a conversation turn or got no answer."""
    api = detect_api(exchange.request)
    if not is_conversational(api):
        return None
    message = read_response(api, exchange).message
    return message if message.parts else None


def call_error(exchange: Exchange, response: ModelResponse) -> Fault | None:
    """Return a call's error, which is either the fault that the proxy saw or the error in the response."""
    fault = exchange.fault
    if response.error:
        if fault and (fault.kind in PROXY_FAULTS or response.error.kind == "unreadable"):
            return fault
        return response.error
    if not response.complete:
        return fault or Fault("stream_cut", "the stream ended without its terminal event")
    if fault and fault.kind == "abandoned":  # the client disconnected, but it had the whole response
        return None
    return fault


def client_timed_out(exchange: Exchange) -> bool:
    """Whether the client disconnected after at least 90% of the timeout that its SDK announced in a header."""
    if not exchange.fault or exchange.fault.kind != "abandoned":
        return False
    for name in _TIMEOUT_HEADERS:
        seconds = loads_or_none(get_header(exchange.request.headers, name) or "")
        if isinstance(seconds, int | float) and 0 < seconds * 900 <= (exchange.latency_ms or 0):
            return True
    return False


def refusal_text(response: ModelResponse) -> str:
    return "".join(part.text for part in response.message.parts if isinstance(part, RefusalPart))


# Findings from the finish reason


def check_finish(response: ModelResponse, output_limit: int | None) -> StepFinding | None:
    """Return a finding if a response was truncated or refused, or ended for a reason that is not a known success.

    A refusal counts only if a field or the finish reason marks it. A refusal that appears only in the response's text
    is not detected.
    """
    if response.finish is Finish.TRUNCATED:
        is_probe = output_limit is not None and output_limit <= _MAX_PROBE_TOKENS
        return None if is_probe else _truncation_finding(response)
    if refusal := refusal_text(response):
        return StepFinding("refusal", "fatal", f"the model refused: {shorten(refusal, 200)}", shorten(refusal, 1000))
    if response.finish is Finish.FILTERED:
        return _filter_finding(response)
    if response.has_malformed_call:
        return StepFinding("bad_arguments", "strategy", "the provider could not parse the model's tool call", "")
    if response.finish is Finish.FAILED or (response.finish is Finish.PENDING and not response.in_background):
        return _failed_response_finding(response)
    return None


def _truncation_finding(response: ModelResponse) -> StepFinding:
    text = response.message.text
    message = "the response was cut off at its limit"
    evidence = f"finish reason {response.ending}"
    if response.usage.output_tokens:
        message += f" after {response.usage.output_tokens:,} tokens"
    if text:
        evidence += f"; it ends with: …{text[-200:]}"
    elif not response.message.calls:
        message += ", before the model had begun its answer"
    return StepFinding("truncated", "strategy", message, evidence)


def _filter_finding(response: ModelResponse) -> StepFinding:
    reason = response.ending
    evidence = f"finish reason {reason}"
    if text := response.message.text:
        evidence += f"; it said: {shorten(text, 500)}"
    message = f"the provider refused or blocked the response ({reason})"
    return StepFinding("refusal", "fatal", message, evidence, pattern=reason)


def _failed_response_finding(response: ModelResponse) -> StepFinding:
    reason = response.ending
    is_known = reason.lower() in FINISH_BY_REASON
    meaning = "so it is incomplete" if is_known else "which Playhead does not know to be a success"
    message = f"the response ended with the finish reason {shorten(reason, 100)}, {meaning}"
    evidence = shorten(response.message.text, 500)
    return StepFinding("failed_reply", "strategy", message, evidence, pattern=reason[:100], guess=not is_known)


# Routing


def final_destination(exchange: Exchange, requested_model: str | None) -> tuple[str, str | None]:
    """Return the upstream and the model that a call was last sent to."""
    upstream = exchange.upstream
    model = requested_model
    if exchange.attempts:
        upstream = exchange.attempts[-1].upstream
        model = exchange.attempts[-1].model or requested_model
    return upstream, limit_name(model)


def limit_name(model: str | None) -> str | None:
    """Cut a model's name, which a client or a provider chose, to the length that is stored."""
    return None if model is None else model[:MAX_NAME_CHARS]


def with_routing(step: Step, exchange: Exchange) -> Step:
    """Add to a model step its attempts and the reason for its route. `step` must already have its outcome, if any."""
    attempts = _list_attempts(step, exchange)
    route = StepRoute(reason=_explain_route(exchange, attempts), agent_reason=exchange.labels.reason)
    if decision := exchange.decision:
        route = replace(
            route, policy=decision.policy, rule=decision.rule, candidates=decision.candidates, key=decision.key
        )
    return replace(step, route=route, attempts=attempts)


def _list_attempts(step: Step, exchange: Exchange) -> tuple[Attempt, ...]:
    """List a call's attempts. The proxy records no outcome for the last attempt, so its outcome comes from the step."""
    if exchange.attempts:
        *earlier, last = exchange.attempts
    elif _went_straight_upstream(exchange):
        earlier = []
        last = Attempt(target=exchange.upstream, upstream=exchange.upstream, model=None)
    else:
        return ()
    last = replace(last, model=last.model or step.requested_model)
    if last.error or exchange.in_flight:
        return *earlier, last

    status = None if exchange.has_proxy_error else step.status
    error = None
    if step.error:
        error = AttemptError(step.error.kind, step.error.message, _error_body(exchange, status))
    latency_ms = None
    if step.latency_ms is not None:
        elapsed_before = sum(attempt.wait_ms + (attempt.latency_ms or 0) for attempt in earlier) + last.wait_ms
        latency_ms = round(max(0, step.latency_ms - elapsed_before), 3)
    return *earlier, replace(last, status=status, error=error, latency_ms=latency_ms)


def _went_straight_upstream(exchange: Exchange) -> bool:
    """Whether a call with no recorded attempts was sent at all."""
    if exchange.refused or exchange.replayed:
        return False
    if not exchange.decision:
        return True
    had_no_candidate = exchange.fault is not None and exchange.fault.kind == "no_candidate"
    return not (exchange.decision.rule or had_no_candidate)


def _error_body(exchange: Exchange, status: int | None) -> str | None:
    response = exchange.response
    if not response or response.encoded or status is None or status < 300:
        return None
    return response.body[:_MAX_ERROR_BODY_BYTES].decode("utf-8", "replace") or None


def _explain_route(exchange: Exchange, attempts: tuple[Attempt, ...]) -> str:
    decision = exchange.decision
    if exchange.refused and exchange.fault and exchange.fault.kind == "budget":
        return "the call was not sent, since a budget did not allow it"
    if exchange.refused:
        return "the call was not sent, since its run was stopped"
    if decision and decision.rule:
        return _explain_decision(exchange, decision, attempts)
    if exchange.swapped and attempts:
        return f"the replay sent the call to '{attempts[-1].target}'"
    if exchange.labels.reason:
        return exchange.labels.reason
    if exchange.replayed:
        source = "a mock" if exchange.mocked else "a recording"
        return f"the call was not routed: {source} answered it"
    if decision:
        return decision.reason
    return f"no route is configured, so the call went to '{exchange.upstream}' as it was"


def _explain_decision(exchange: Exchange, decision: Decision, attempts: tuple[Attempt, ...]) -> str:
    reasons = [decision.reason]
    if fallback := _explain_fallback(decision, attempts):
        reasons.append(fallback)
    if attempts and _failed_too_late_to_retry(exchange, attempts[-1]):
        reasons.append(
            "its error was not retried, since the client was already receiving the response (see timeout_seconds)"
        )
    if exchange.labels.reason:
        reasons.append(f"the agent said: {exchange.labels.reason}")
    return "; ".join(reasons)


def _failed_too_late_to_retry(exchange: Exchange, last: Attempt) -> bool:
    """Whether a 200 response held a retryable error that the proxy had not seen when it began to relay it."""
    if last.status != 200 or not last.error or last.error.kind not in _RETRYABLE_ERRORS:
        return False
    return not exchange.fault and not exchange.attempts[-1].error


def _explain_fallback(decision: Decision, attempts: tuple[Attempt, ...]) -> str | None:
    latest_by_target = {attempt.target: attempt for attempt in attempts}
    if len(latest_by_target) < 2:
        return None
    *failed, last = latest_by_target.values()
    text = f"it fell back to '{last.target}'"
    limits = (candidate.output_limit for candidate in decision.candidates if candidate.target == last.target)
    if limit := next(limits, None):
        text += f", with the limit on output lowered to {limit:,} tokens"
    failures = [f"'{attempt.target}' ({_describe_failure(attempt)})" for attempt in failed]
    return f"{text}, since {format_list(failures)} failed"


def _describe_failure(attempt: Attempt) -> str:
    if attempt.status and attempt.status >= 300:
        return str(attempt.status)
    if attempt.error:
        return attempt.error.kind.replace("_", " ")
    return "no response"

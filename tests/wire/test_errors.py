"""Classifying the errors of providers."""

import json

import pytest

from playhead.schemas.exchange import Fault
from playhead.wire.errors import ErrorCode, classify_error, is_context_too_long, parse_error_response


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 8192 tokens.",
        "prompt is too long: 210000 tokens > 200000 maximum",
        "Input is too long for requested model.",
        "input length and `max_tokens` exceed context limit",
        "The input token count (1200000) exceeds the maximum number of tokens allowed",
        "The input token count is 40000 but the model only supports up to 32768",
        "The context is over the max size",
        "the request exceeds the available context size",
        "Too many tokens in the request",
        "Request too large",
        "输入超长",
    ],
)
def test_an_error_about_the_requests_length_is_recognised(message):
    assert is_context_too_long(Fault("provider_error", message))


@pytest.mark.parametrize(
    "message", ["The request took too long", "context deadline exceeded", "context canceled: rate limit", "Overloaded"]
)
def test_other_errors_are_not_about_the_requests_length(message):
    assert not is_context_too_long(Fault("provider_error", message))


@pytest.mark.parametrize(
    ("status", "error", "code"),
    [
        (429, {"code": "insufficient_quota", "message": "You exceeded your current quota."}, ErrorCode.NO_CREDIT),
        (429, {"code": 429, "message": "One backend said insufficient_quota."}, ErrorCode.RATE_LIMITED),
        (429, {"code": "rate_limit_exceeded", "message": "Slow down."}, ErrorCode.RATE_LIMITED),
        (400, {"message": "prompt is too long"}, ErrorCode.CONTEXT_TOO_LONG),
        (500, {"message": "It broke."}, ErrorCode.OTHER),
    ],
)
def test_an_error_response_is_classified(status, error, code):
    assert classify_error(parse_error_response(status, json.dumps({"error": error}).encode())) is code


def test_a_stored_error_is_classified_from_its_kind_and_message():
    stored = Fault("rate_limited", "insufficient_quota: You exceeded your current quota.")
    assert classify_error(stored) is ErrorCode.NO_CREDIT
    assert classify_error(None) is None

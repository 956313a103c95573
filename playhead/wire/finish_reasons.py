"""What each finish reason says of a reply. One that is not listed here counts as a failure."""

import enum


class Finish(enum.Enum):
    WHOLE = enum.auto()
    PENDING = enum.auto()  # the provider is still at work on it
    TRUNCATED = enum.auto()
    FILTERED = enum.auto()
    FAILED = enum.auto()


_REASONS = {
    Finish.WHOLE: (
        *("stop", "tool_calls", "function_call", "completed"),  # OpenAI, and Gemini's STOP
        *("end_turn", "stop_sequence", "tool_use", "pause_turn", "compaction"),  # Anthropic
        *("eos", "eos_token", "end", "complete", "normal", "tool_call"),  # servers that imitate OpenAI
    ),
    Finish.PENDING: ("queued", "in_progress"),
    Finish.TRUNCATED: (
        *("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"),
        *("max_messages", "reasoning_deadline_exceeded", "server_timeout", "continuation"),
    ),
    Finish.FILTERED: (
        *("refusal", "content_filter", "content_filtered", "guardrail_intervened", "sensitive"),
        *("safety", "recitation", "blocklist", "prohibited_content", "spii", "jailbreak", "model_armor", "escalation"),
        *("image_safety", "image_recitation", "image_prohibited_content", "pup_limited_disabled"),
    ),
    Finish.FAILED: (
        *("error", "failed", "cancelled", "incomplete", "steered", "schema_enforcement_failed"),
        *("language", "other", "image_other", "no_image", "malformed_function_call", "malformed_response"),
        *("unexpected_tool_call", "too_many_tool_calls", "missing_thought_signature", "blocked_reason_unspecified"),
    ),
}
KNOWN_REASONS = {reason: finish for finish, reasons in _REASONS.items() for reason in reasons}


def finish_of(reason: str | None) -> Finish:
    """Some servers give no reason for a whole reply."""
    if not reason:
        return Finish.WHOLE
    return KNOWN_REASONS.get(reason.lower(), Finish.FAILED)

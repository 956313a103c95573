"""Builds responses of the Responses API, Anthropic and Gemini, for tests that need an unusual field in one."""

import secrets

MESSAGES = "/v1/messages"
RESPONSES = "/responses"
GEMINI = "/v1beta/models/gemini-3-flash-preview:generateContent"


def user(text):
    return {"role": "user", "content": text}


def response(*output, model="gpt-5", **more):
    """Build a response of the Responses API. A string stands for a message."""
    items = [
        {"type": "message", "role": "assistant", "content": item} if isinstance(item, str) else item for item in output
    ]
    usage = {"input_tokens": 1000, "output_tokens": 100}
    head = {"id": f"resp_{secrets.token_hex(8)}", "model": model, "status": "completed", "usage": usage}
    return head | {"output": items} | more


def message(*content, stop="end_turn", **usage):
    """Build a response of Anthropic's. A string stands for a text block."""
    blocks = [{"type": "text", "text": block} if isinstance(block, str) else block for block in content]
    usage = {"input_tokens": 1000, "output_tokens": 100} | usage
    return {"model": "claude-opus-5", "role": "assistant", "content": blocks, "stop_reason": stop, "usage": usage}


def candidate(*parts, finish="STOP", model="gemini-3-flash-preview", more=None, **usage):
    """Build a response of Gemini's. `more` adds fields to its candidate."""
    first = {"content": {"role": "model", "parts": list(parts)}, "finishReason": finish} | (more or {})
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 100} | usage
    return {"candidates": [first], "usageMetadata": usage, "modelVersion": model}


def streamed_message(reply, closing_usage):
    return (
        {"type": "message_start", "message": reply | {"stop_reason": None}},
        {"type": "message_delta", "delta": {"stop_reason": reply["stop_reason"]}, "usage": closing_usage},
        {"type": "message_stop"},
    )

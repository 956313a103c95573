"""Replies of Responses, Anthropic and Gemini, for tests that need one field or another to be odd."""

import secrets

MESSAGES, RESPONSES = "/v1/messages", "/responses"
GEMINI = "/v1beta/models/gemini-3-flash-preview:generateContent"


def user(text):
    return {"role": "user", "content": text}


def response(*output, model="gpt-5", **more):
    said = [{"type": "message", "role": "assistant", "content": one} if isinstance(one, str) else one for one in output]
    usage = {"input_tokens": 1000, "output_tokens": 100}
    head = {"id": f"resp_{secrets.token_hex(8)}", "model": model, "status": "completed", "usage": usage}
    return head | {"output": said} | more


def message(*content, stop="end_turn", **usage):
    blocks = [{"type": "text", "text": one} if isinstance(one, str) else one for one in content]
    usage = {"input_tokens": 1000, "output_tokens": 100} | usage
    return {"model": "claude-opus-5", "role": "assistant", "content": blocks, "stop_reason": stop, "usage": usage}


def candidate(*parts, finish="STOP", model="gemini-3-flash-preview", more=None, **usage):
    one = {"content": {"role": "model", "parts": list(parts)}, "finishReason": finish} | (more or {})
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 100} | usage
    return {"candidates": [one], "usageMetadata": usage, "modelVersion": model}


def streamed_message(reply, closing_usage):
    return (
        {"type": "message_start", "message": reply | {"stop_reason": None}},
        {"type": "message_delta", "delta": {"stop_reason": reply["stop_reason"]}, "usage": closing_usage},
        {"type": "message_stop"},
    )

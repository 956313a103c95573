"""A Bedrock on loopback. It checks each signature by AWS's published steps, without botocore or Playhead's code."""

import base64
import hashlib
import hmac
import json
import re
import struct
import zlib
from urllib.parse import quote

from support.http import JSON
from support.provider import ANSWER, ARGUMENTS

ACCESS_KEY, SECRET_KEY = "DUMMYACCESS0001", "dummy-secret-5d1e8c7a90b3f642"
TOKEN, API_KEY = "dummy-session-a41f7e09c3b2d865", "dummy-bedrock-0e6b39d1f7a8c524"
ACCOUNT = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY, "AWS_SESSION_TOKEN": TOKEN}
NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true"}
CLAUDE = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
FRAMES = {"content-type": "application/vnd.amazon.eventstream"}
USAGE = {"inputTokens": 100, "outputTokens": 10, "totalTokens": 110}


def frame(kind, payload, message_type="event"):
    headers = b""
    for name, value in {f":{message_type}-type": kind, ":message-type": message_type}.items():
        headers += bytes([len(name)]) + name.encode() + b"\7" + struct.pack(">H", len(value)) + value.encode()
    data = json.dumps(payload).encode()
    message = struct.pack(">II", 16 + len(headers) + len(data), len(headers))
    message += struct.pack(">I", zlib.crc32(message)) + headers + data
    return message + struct.pack(">I", zlib.crc32(message))


def chunk(event):
    return frame("chunk", {"bytes": base64.b64encode(json.dumps(event).encode()).decode()})


def converse_frames(*deltas, start=None, reason="end_turn"):
    opening = [frame("messageStart", {"role": "assistant"})]
    if start:
        opening.append(frame("contentBlockStart", {"contentBlockIndex": 0, "start": start}))
    return [
        *opening,
        *(frame("contentBlockDelta", {"contentBlockIndex": 0, "delta": delta}) for delta in deltas),
        frame("contentBlockStop", {"contentBlockIndex": 0}),
        frame("messageStop", {"stopReason": reason}),
        frame("metadata", {"usage": USAGE, "metrics": {"latencyMs": 5}}),
    ]


def claude_frames(block, *deltas, reason="end_turn"):
    events = [
        {"type": "message_start", "message": claude_message([], None)},
        {"type": "content_block_start", "index": 0, "content_block": block},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 10}},
        {"type": "message_stop"},
    ]
    return list(map(chunk, events))


def claude_message(content, reason):
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-sonnet-4-5-20250929"}
    usage = {"input_tokens": 100, "output_tokens": 10}
    return message | {"content": content, "stop_reason": reason, "usage": usage}


def is_authorized(request):
    authorization = request.headers["authorization"] or ""
    if authorization == f"Bearer {API_KEY}":
        return True
    match = re.fullmatch(r"AWS4-HMAC-SHA256 Credential=\w+/(\S+), SignedHeaders=(\S+), Signature=(\w+)", authorization)
    if not match or "host" not in match[2].split(";"):
        return False
    scope, names, signature = match.groups()
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    path, _, query = request.path.partition("?")
    lines = [request.method, quote(path), query, headers, names, hashlib.sha256(request.body).hexdigest()]
    digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    key = f"AWS4{SECRET_KEY}".encode()
    for part in [*scope.split("/"), f"AWS4-HMAC-SHA256\n{request.headers['x-amz-date']}\n{scope}\n{digest}"]:
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex() == signature


def bedrock(request):
    """Asks for the weather tool, and answers once it has the result."""
    if not is_authorized(request):
        return 403, JSON, {"message": "The request signature we calculated does not match."}
    has_result = b"toolResult" in request.body or b"tool_result" in request.body
    is_answer = has_result or b"get_weather" not in request.body
    operation = request.path.rpartition("/")[2]
    if operation.endswith("stream"):
        frames = _stream(operation, is_answer)
        return 200, FRAMES, (part for part in frames)
    reason = "end_turn" if is_answer else "tool_use"
    if operation == "invoke":
        call = {"type": "tool_use", "id": "toolu_0001", "name": "get_weather", "input": ARGUMENTS}
        return 200, JSON, claude_message([{"type": "text", "text": ANSWER} if is_answer else call], reason)
    call = {"toolUse": {"toolUseId": "tooluse_0001", "name": "get_weather", "input": ARGUMENTS}}
    message = {"role": "assistant", "content": [{"text": ANSWER} if is_answer else call]}
    return 200, JSON, {"output": {"message": message}, "stopReason": reason, "usage": USAGE}


def _stream(operation, is_answer):
    whole = ANSWER if is_answer else json.dumps(ARGUMENTS)
    halves = [whole[:5], whole[5:]]
    if operation == "converse-stream":
        if is_answer:
            return converse_frames(*({"text": half} for half in halves))
        start = {"toolUse": {"toolUseId": "tooluse_0001", "name": "get_weather"}}
        return converse_frames(*({"toolUse": {"input": half}} for half in halves), start=start, reason="tool_use")
    if is_answer:
        return claude_frames({"type": "text", "text": ""}, *({"type": "text_delta", "text": half} for half in halves))
    block = {"type": "tool_use", "id": "toolu_0001", "name": "get_weather", "input": {}}
    deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves]
    return claude_frames(block, *deltas, reason="tool_use")

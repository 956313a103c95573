"""A mock's outcome as the reply that its caller reads: a hook, an MCP client, an HTTP client or a model's SDK."""

import re
from collections.abc import Sequence
from typing import Any

from playhead.replay.matching.take import RecordedCall
from playhead.replay.mocks.file import MockOutcome, ProviderFault
from playhead.replay.playing.played import TapeResponse, made_up
from playhead.schemas import jsontext
from playhead.schemas.apis import Api
from playhead.schemas.exchange import HOOK, STDIO, Request, new_id
from playhead.schemas.messages import Message, TextPart
from playhead.wire import mcp
from playhead.wire.dialect import ModelResponse
from playhead.wire.errors import error_body
from playhead.wire.translation.ask import OutgoingResponse
from playhead.wire.translation.writers import content_type, framing_of, write_reply
from playhead.wire.values import Json, as_text, obj, objects

_OF_A_CLASS = ("dataclass", "model", "model_json")


def tool_reply(
    outcome: MockOutcome, request: Request, rpc: mcp.Rpc | None, name: str, takes: Sequence[RecordedCall]
) -> TapeResponse:
    """`takes` are those of the same upstream. They show what kind of value the caller expects."""
    if request.method == HOOK:
        return made_up(200, jsontext.dumps(_of_a_hook(outcome, name, takes)))
    if rpc:
        result = _of_a_server(outcome, name, takes) | ({"resultType": "complete"} if rpc.is_stateless else {})
        message = mcp.response_to(next(iter(rpc.ids), None), result=result)
        return made_up(200, jsontext.dumps(message) + b"\n" * (request.method == STDIO))
    named = re.match(r"(?:HTTP )?([45]\d\d)\b", outcome.error or "")
    status = 200 if outcome.error is None else int(named[1]) if named else 500
    body = jsontext.encodable(text_of(outcome)).encode()
    kind = "text/plain; charset=utf-8" if jsontext.loads_or_none(body) is None else "application/json"
    return TapeResponse(status, [("content-type", kind), ("content-length", str(len(body)))], body)


def text_of(outcome: MockOutcome) -> str:
    return as_text(outcome.result) if outcome.error is None else outcome.error


def _parsed(result: Any) -> Any:
    """A flag can give only text."""
    parsed = jsontext.loads_or_none(result) if isinstance(result, str) else None
    return result if parsed is None else parsed


def _of_a_hook(outcome: MockOutcome, name: str, takes: Sequence[RecordedCall]) -> Json:
    replies = (take.exchange.response for take in takes if take.tool == name)
    recorded = [obj(jsontext.loads_or_none(reply.body)) for reply in replies if reply]
    restore: Json = {"awaited": True} if any(obj(one.get("restore")).get("awaited") for one in recorded) else {}
    if outcome.error is not None:
        named = outcome.raises or "RuntimeError"
        module, _, kind = named.rpartition(":" if ":" in named else ".")
        restore["classes"] = [f"{module or 'builtins'}:{kind}"]
        return {"error": {"type": kind, "message": outcome.error}, "restore": restore}
    sample = next((one for one in recorded if one.get("result") is not None), {"result": ""})
    result = outcome.result if isinstance(sample["result"], str) else _parsed(outcome.result)
    recipe = obj(obj(sample.get("restore")).get("value"))
    if isinstance(result, dict) and recipe.get("type") in _OF_A_CLASS:
        restore["value"] = recipe
    return {"result": result} | ({"restore": restore} if restore else {})


def _of_a_server(outcome: MockOutcome, name: str, takes: Sequence[RecordedCall]) -> Json:
    result: Json = {"content": [{"type": "text", "text": text_of(outcome)}], "isError": outcome.error is not None}
    lists = (take.exchange.response for take in takes if take.rpc and take.rpc.method == mcp.LIST)
    listed = (obj(obj(mcp.response_in(reply.body)).get("result")).get("tools") for reply in lists if reply)
    schemas = (obj(tool.get("outputSchema")) for tools in listed for tool in objects(tools) if tool.get("name") == name)
    if outcome.error is None and (schema := next(schemas, None)):  # a client then insists on structured content
        value, wrapped = _parsed(outcome.result), obj(schema.get("properties"))
        if wrapped.keys() == {"result"} and obj(value).keys() != {"result"}:
            value = {"result": outcome.result if obj(wrapped["result"]).get("type") == "string" else value}
        result["structuredContent"] = value if isinstance(value, dict) else {"result": value}
    elif outcome.error is None and not takes:  # no tape shows the schema, so the mock's own type must
        result["structuredContent"] = outcome.result if isinstance(outcome.result, dict) else {"result": outcome.result}
    return result


def fault_reply(fault: ProviderFault, api: Api, request: Request, model: str | None) -> TapeResponse:
    if fault.status:
        code = "rate_limit_exceeded" if fault.status == 429 else "mocked_fault"
        return made_up(fault.status, error_body(api, fault.status, code, fault.message), ("retry-after-ms", "1"))
    framing = framing_of(api, request, obj(jsontext.loads_or_none(request.body)))
    reply = ModelResponse(new_id(), model, Message("assistant", (TextPart(f"playhead: {fault.message}"),)))
    whole = write_reply(api, OutgoingResponse(reply, "stop"), framing)
    if (end := whole.find(b"\n\n", whole.find(b"playhead: ")) + 2) < 2 or api == "gemini":
        end = len(whole) // 2
    return TapeResponse(200, [("content-type", content_type(framing))], whole[:end], cut_after=0.0)

"""Tells from the history whether a tool failed.

Few APIs have a flag for it, so the rest is a guess from how a result begins. What it contains further on never counts:
a search result may well be about errors.
"""

import re
from typing import Any

from playhead.schemas import jsontext
from playhead.schemas.messages import ToolResult
from playhead.schemas.runs import ToolOutcome
from playhead.wire.dialect import Prompt

_LONGEST_EVIDENCE = 1000
_LONGEST_JSON_ERROR = 20_000
_FRAMEWORKS = re.compile(r"An error occurred while running the tool|Error executing tool |Tool '[^']+' failed after ")
_OPENINGS = re.compile(
    r"""[\s❌⚠️]*(?:
        (?i:\[error\]|<\w*error>)
      | (?i:(?:tool\ )?(?:error|exception|fatal|failed|failure))(?:\ \d{3})?\s*(?:[:：!]|-\s|\.?\s*\Z)
      | Error\ (?:while|when|during|in\ tool|calling|invoking|running|fetching)\b
      | Failed\ to\b | An\ (?:unexpected\ )?error\ occurred
      | Traceback\ \(most\ recent\ call\ last\)
      | (?:\w{1,40}\.){0,5}[A-Z]\w{0,40}(?:Error|Exception)[:(]
      | [\[【]?(?:错误|錯誤|异常|異常|出错了?|报错)(?:信息)?\s*(?:[\]】:：，,!！。]|\Z)
      | [\u4e00-\u9fff]{0,8}(?:失败|失敗|出错|超时|发生错误|出现错误|发生异常)了?\s*(?:[:：，,!！。(（]|\Z)
    )""",
    re.VERBOSE,
)
_MESSAGE_KEYS = ("msg", "message", "errmsg", "detail")


def new_outcomes(prompt: Prompt) -> tuple[ToolOutcome, ...]:
    """Of the results after the last assistant turn. Those before it are echoes, which an earlier step has."""
    results: list[ToolResult] = []
    names: dict[str | None, str] = {}
    in_turn = False
    for message in reversed(prompt.messages):
        if message.role == "assistant":
            names |= {call.id: call.name for call in message.calls}
            in_turn = True
        elif in_turn:
            break
        else:
            results += [part for part in reversed(message.parts) if isinstance(part, ToolResult)]
    return tuple(_outcome(result, result.name or names.get(result.call_id)) for result in reversed(results))


def has_failed(result: ToolResult) -> bool:
    return _outcome(result, None).error is not None


def _outcome(result: ToolResult, name: str | None) -> ToolOutcome:
    certain = result.is_error or bool(_FRAMEWORKS.match(result.text))
    if not certain and not _reads_as_failure(result.text):
        return ToolOutcome(result.call_id, name)
    return ToolOutcome(result.call_id, name, result.text.strip()[:_LONGEST_EVIDENCE] or "(no text)", not certain)


def _reads_as_failure(text: str) -> bool:
    if len(text) < _LONGEST_JSON_ERROR and text.lstrip().startswith(("{", '"')):
        value = jsontext.loads_or_none(text)
        if isinstance(value, dict) and len(value) == 1 and value.keys() <= {"result", "output", "content"}:
            [value] = value.values()  # Gemini takes only objects, so its clients wrap what a tool returns
        if isinstance(value, dict):
            return _holds_failure(value)
        text = value if isinstance(value, str) else ""
    return bool(_OPENINGS.match(text[:200]))


def _holds_failure(result: dict[str, Any]) -> bool:
    if result.get("success") is True or result.get("ok") is True:
        return False
    code = str(result.get("code") or result.get("status_code") or result.get("status"))
    return (
        result.get("success") is False
        or result.get("ok") is False
        or result.get("isError") is True
        or (isinstance(result.get("error"), str | dict | bool) and bool(result["error"]))
        or str(result.get("errcode") or "0") != "0"
        or code.lower() == "error"
        or (bool(re.fullmatch(r"[45]\d\d", code)) and any(key in result for key in _MESSAGE_KEYS))
    )

"""Tells from the history whether a tool failed.

Few APIs have a flag for it, so the rest is a guess from how a result begins. What it contains further on never counts:
a search result may well be about errors.
"""

import re
from typing import Any

from playhead.analysis.reading.prose import python_literal
from playhead.schemas import jsontext
from playhead.schemas.messages import ToolResultPart
from playhead.schemas.patterns import matches
from playhead.schemas.runs import Class
from playhead.wire.values import obj, word

_LONGEST_LINE = 500
_LONGEST_SEARCHED = 100_000
_LONGEST_JSON_ERROR = 20_000
_FRAMEWORKS = re.compile(
    r"""An\ error\ occurred\ (?:while\ running\ the|while\ parsing|when\ calling)\ tool
      | Error\ (?:executing|invoking)\ tool[\ :] | Tool\ '[^']+'\ failed\ after\  | MCP\ error\ -\d
      | I\ encountered\ an\ error\ while\ trying\ to\ use\ the\ tool | tool\ invoke\ error:""",
    re.VERBOSE,
)
# These repeat the call before they say what went wrong.
_WRAPPING = re.compile(
    r"(?s)Failed to invoke function .*? because of error |Error (?:execut|invok)ing tool '.*?\}(?::| with error:)\s"
)
_RETRY_PROMPT = "\n\nFix the errors and try again."  # pydantic-ai's
_THROWN = re.compile(
    r"(?:\| )?(?:[\w.]{0,200}(?:Error|Exception|Exceeded|Interrupt|Timeout)|panic)(?: \[\w+\])?(?::|$)"
)
_PASSING = re.compile(
    r"(?i)time[d -]{0,2}out|rate.?limit|too many requests|temporar|unavailable|connection ?(?:error|refused|reset)"
    r"|\b(?:408|429|50[234])\b|超时|限流|繁忙|稍后"
)
_FINAL = re.compile(
    r"(?i)permission|\bforbidden|unauthori[sz]ed|access denied|not ?found|no such|does not exist"
    r"|\b40[134]\b|权限|未授权|不存在|未找到"
)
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
_NONE = r"(?:0|none|null|nil|false|n/a|no errors?|无|没有)"
_NONE_OF_IT = re.compile(  # as in "Failed: 0, Passed: 12"
    r"(?i)\W*(?:(?:failed|failure|失败)\s*[:：]\s*0|(?:error|错误|异常)\s*[:：]\s*(?:none|无))\s*(?:[,;，；。]|\.?\Z)"
)
_MESSAGE_KEYS = ("msg", "message", "errmsg", "detail")


def failure_in(result: ToolResultPart, pattern: str | None = None) -> tuple[str, bool] | None:
    """If the tool failed: the line that says how, and whether it is a guess. A tool's own pattern ends all guessing."""
    text = result.text
    if result.is_error or _FRAMEWORKS.match(text) or text.endswith(_RETRY_PROMPT):
        return error_line(text), False
    if pattern:
        return (error_line(text), False) if matches(pattern, text) else None
    return (error_line(text), True) if _reads_as_failure(text) else None


def error_line(text: str) -> str:
    """A traceback names its error last, and anything else first."""
    text = _message_in(_value_of(text)) or text
    text = text.removesuffix(_RETRY_PROMPT)
    if wrapped := _WRAPPING.match(text[:_LONGEST_JSON_ERROR]):
        text = text[wrapped.end() :]
    if "Traceback (most recent call last)" in text:
        text = last_words(text[-_LONGEST_SEARCHED:])
    return " ".join(text[: _LONGEST_LINE * 4].split())[:_LONGEST_LINE] or "(no text)"


def _message_in(document: object) -> str | None:
    """With its code, if it has one."""
    fields = obj(obj(document).get("error")) or obj(document)
    said = next(filter(None, (word(fields.get(key)) for key in ("error", *_MESSAGE_KEYS, "result", "output"))), None)
    code = next(filter(None, (fields.get(key) for key in ("code", "errcode", "status_code"))), None)
    return f"{code}: {said}" if said and isinstance(code, int | str) else said


def last_words(stderr: str) -> str:
    """The line in which a dying program says why. Node.js and others print a stack and more after it."""
    lines = [line.strip() for line in stderr.splitlines() if line.strip()]
    return next((line for line in reversed(lines) if _THROWN.match(line)), lines[-1] if lines else "")[:_LONGEST_LINE]


def may_have_acted(error: str) -> bool:
    """A call that timed out may have gone through all the same."""
    return bool(re.search(r"(?i)time[d -]{0,2}out|connection ?(?:reset|closed|aborted)|\b50[24]\b|超时", error))


def class_of(error: str) -> Class:
    return "retryable" if _PASSING.search(error) else "fatal" if _FINAL.search(error) else "strategy"


def _value_of(text: str) -> Any:
    """JSON, or what Python's str() makes of a dict."""
    if len(text) >= _LONGEST_JSON_ERROR or not text.lstrip().startswith(("{", '"')):
        return None
    return python_literal(text) if text.lstrip().startswith("{'") else jsontext.loads_or_none(text)


def _reads_as_failure(text: str) -> bool:
    if (value := _value_of(text)) is not None:
        if isinstance(value, dict) and len(value) == 1 and value.keys() <= {"result", "output", "content"}:
            [value] = value.values()  # Gemini takes only objects, so its clients wrap what a tool returns
        if isinstance(value, dict):
            return _holds_failure(value)
        text = value if isinstance(value, str) else ""
    return bool(_OPENINGS.match(text[:200])) and not _NONE_OF_IT.match(text[:200])


def _holds_failure(result: dict[str, Any]) -> bool:
    if result.get("success") is True or result.get("ok") is True:
        return False
    error, others = result.get("error"), result.keys() - {"errors", "extensions"}
    code = str(result.get("code") or result.get("status_code") or result.get("status"))
    return (
        result.get("success") is False
        or result.get("ok") is False
        or result.get("isError") is True
        or (isinstance(error, str | dict | bool) and bool(error) and not re.fullmatch(_NONE, str(error), re.IGNORECASE))
        or (isinstance(result.get("errors"), list) and bool(result["errors"]) and not any(map(result.get, others)))
        or str(result.get("errcode") or "0") != "0"
        or code.lower() == "error"
        or (bool(re.fullmatch(r"[45]\d\d", code)) and any(key in result for key in _MESSAGE_KEYS))
    )

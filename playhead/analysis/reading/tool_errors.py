"""Decides from a tool's result whether the tool failed, and reduces an error to one line.

A failure is certain if the API flags it, if it has the wording of an agent framework, or if the tool's `error_pattern`
matches. Otherwise the failure is guessed from how the result begins. The rest of the text is ignored, because a search
result may well be about errors.

If a shell tool's result says how its command ended, the exit code decides. With an `error_pattern`, nothing is guessed.
"""

import ast
import re
import warnings
from typing import Any, NamedTuple

from msgspec.structs import replace

from playhead.analysis.boilerplate import without_boilerplate
from playhead.analysis.digests import short_hash
from playhead.analysis.shell.commands import is_shell_tool
from playhead.analysis.shell.results import ShellResult, parse_shell_results
from playhead.schemas import jsontext
from playhead.schemas.messages import ToolResultPart
from playhead.schemas.patterns import pattern_matches
from playhead.schemas.readings import CommandFact, ResultFact
from playhead.schemas.runs import FindingClass
from playhead.wire.values import as_dict, optional_str

_MAX_LINE_CHARS = 500
_MAX_TRACEBACK_CHARS = 100_000
_MAX_JSON_CHARS = 20_000

# How the Agents SDK, LangChain, smolagents, CrewAI, Qwen-Agent, Dify, Codex and MCP begin a tool's error.
_FRAMEWORK_ERROR = re.compile(
    r"""
      An\ error\ occurred\ (?:while\ running\ the|while\ parsing|when\ calling)\ tool
    | Error\ (?:executing|invoking)\ tool[\ :]
    | Tool\ '[^']+'\ failed\ after[ ]
    | MCP\ error\ -\d
    | I\ encountered\ an\ error\ while\ trying\ to\ use\ the\ tool
    | tool\ invoke\ error:
    | Script\ failed\nWall\ time | apply_patch\ verification\ failed: | unsupported\ (?:custom\ tool\ )?call:
    """,
    re.VERBOSE,
)
_RETRY_PROMPT = "\n\nFix the errors and try again."  # how pydantic-ai ends a tool's error
# Some frameworks repeat the call before they say what went wrong.
_REPEATED_CALL = re.compile(
    r"(?s)Failed to invoke function .*? because of error |Error (?:execut|invok)ing tool '.*?\}(?::| with error:)\s"
    r"|Script failed\n.*?Script error:\s"
)
_EXCEPTION_LINE = re.compile(
    r"(?:\| )?(?:[\w.]{0,200}(?:Error|Exception|Exceeded|Interrupt|Timeout)|panic)(?: \[\w+\])?(?::|$)"
)

_ERROR_OPENING = re.compile(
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
_NO_ERROR_OPENING = re.compile(  # as in "Failed: 0, Passed: 12"
    r"(?i)\W*(?:(?:failed|failure|失败)\s*[:：]\s*0|(?:error|错误|异常)\s*[:：]\s*(?:none|无))\s*(?:[,;，；。]|\.?\Z)"
)
_NO_ERROR_VALUE = re.compile(r"(?i)0|none|null|nil|false|n/a|no errors?|无|没有")
_MESSAGE_KEYS = ("msg", "message", "errmsg", "detail")

_RETRYABLE = re.compile(
    r"(?i)time[d -]{0,2}out|rate.?limit|too many requests|temporar|unavailable|connection ?(?:error|refused|reset)"
    r"|\b(?:408|429|50[234])\b|超时|限流|繁忙|稍后"
)
_FATAL = re.compile(
    r"(?i)permission|\bforbidden|unauthori[sz]ed|access denied|not ?found|no such|does not exist"
    r"|\b40[134]\b|权限|未授权|不存在|未找到"
)
_BROKE_A_RULE = re.compile(
    r"(?i)\b(?:cannot|can['’]t|not|no|non|only|must|should|invalid|already|ineligible|insufficient|expired)\b"
    r"|不能|不可|不支持|不符合|无效|不足"
)
_BROKE_DOWN = re.compile(
    r"(?i)permission|forbidden|authori[sz]|authenticat|denied|credential|quota|\b(?:40[13]|5\d\d)\b|internal|unexpected"
    r"|server|service|backend|database|network|\bconnect|respon[ds]|reach|\bdown\b|outage|try again|traceback"
    r"|exception|(?:type|key|attribute|name|index|runtime|os|io)error|权限|未授权|服务|网络"
)
_OUTCOME_UNKNOWN = re.compile(r"(?i)time[d -]{0,2}out|connection ?(?:reset|closed|aborted)|\b50[24]\b|超时")


class CalledTool(NamedTuple):
    """What is known of a call that helps to read its result."""

    name: str = ""
    error_pattern: str | None = None
    searches: tuple[int, ...] = ()
    """The positions of its shell commands that exit with 1 when they find nothing."""
    flags_failures: bool = False
    """Whether the client flags every failure of this tool, so that a result with no flag is only output."""


def read_outcome(result: ToolResultPart, tool: CalledTool) -> ResultFact:
    """Return the facts that a result's text shows: whether the call failed, and how its commands ended."""
    text = without_boilerplate(result.text) or result.text  # Claude Code appends reminders to a result
    shell_results = _read_shell_results(text, result.is_error, tool)
    fact = ResultFact(text=result.text)
    if shell_results:
        commands = tuple(_to_command_fact(shell, n in tool.searches) for n, shell in enumerate(shell_results))
        fact = replace(fact, commands=commands, outcome=short_hash(*(shell.digest() for shell in shell_results)))
    elif text != result.text:
        fact = replace(fact, outcome=short_hash(text))

    if error := next((command.error for command in fact.commands if command.error), None):
        return replace(fact, error=error, guess=shell_results[0].is_guess and not result.is_error)
    has_exit_code = any(shell.exit_code for shell in shell_results)  # a search that found nothing may be flagged
    if _is_reported_failure(text, result.is_error and not has_exit_code, tool):
        return replace(fact, error=summarize_error(text))
    may_guess = not (tool.error_pattern or tool.flags_failures or shell_results)
    if may_guess and _looks_like_failure(text):
        return replace(fact, error=summarize_error(text), guess=True)
    return fact


def _is_reported_failure(text: str, is_flagged: bool, tool: CalledTool) -> bool:
    if is_flagged or (tool.error_pattern and pattern_matches(tool.error_pattern, text)):
        return True
    return not tool.flags_failures and bool(_FRAMEWORK_ERROR.match(text) or text.endswith(_RETRY_PROMPT))


def _read_shell_results(text: str, is_flagged: bool, tool: CalledTool) -> list[ShellResult]:
    if not is_shell_tool(tool.name) and tool.name != "apply_patch":  # Codex reports a patch as it does a command
        return []
    results = parse_shell_results(text)
    if is_flagged:
        return results
    if tool.flags_failures:
        return [result for result in results if result.exit_code is None]
    if tool.error_pattern:
        return [result for result in results if not result.is_guess]
    return results


def _to_command_fact(result: ShellResult, is_search: bool) -> CommandFact:
    if result.exit_code is None:
        return CommandFact(running_job=result.job)
    if result.exit_code == 0 or (is_search and result.found_nothing):
        return CommandFact()
    return CommandFact(error=result.describe())


def _looks_like_failure(text: str) -> bool:
    value = _parse_structured(text)
    if value is None:
        value = text
    if isinstance(value, dict) and len(value) == 1 and value.keys() <= {"result", "output", "content"}:
        [value] = value.values()  # some APIs take only objects, so their clients wrap what a tool returns
    if isinstance(value, dict):
        return _object_reports_failure(value)
    if not isinstance(value, str):
        return False
    start = value[:200]
    return bool(_ERROR_OPENING.match(start)) and not _NO_ERROR_OPENING.match(start)


def _object_reports_failure(result: dict[str, Any]) -> bool:
    if result.get("success") is True or result.get("ok") is True:
        return False
    if result.get("success") is False or result.get("ok") is False or result.get("isError") is True:
        return True
    return _has_error_field(result) or _has_only_errors(result) or _has_error_code(result)


def _has_error_field(result: dict[str, Any]) -> bool:
    error = result.get("error")
    if not error or not isinstance(error, str | dict | bool):
        return False
    return not _NO_ERROR_VALUE.fullmatch(str(error))


def _has_only_errors(result: dict[str, Any]) -> bool:
    """Whether a result has a list of errors and no data, as a failed GraphQL query has."""
    errors = result.get("errors")
    if not errors or not isinstance(errors, list):
        return False
    return not any(result[key] for key in result.keys() - {"errors", "extensions"})


def _has_error_code(result: dict[str, Any]) -> bool:
    if str(result.get("errcode") or "0") != "0":
        return True
    code = str(_first_value(result, "code", "status_code", "status"))
    if re.fullmatch(r"[45]\d\d", code):  # without a message, this may be data such as an area code
        return any(key in result for key in _MESSAGE_KEYS)
    return code.lower() == "error"


def _first_value(fields: dict[str, Any], *keys: str) -> Any:
    """Return the first of these fields that is not empty, or None."""
    return next(filter(None, map(fields.get, keys)), None)


def summarize_error(text: str) -> str:
    """Reduce an error to one line: the message of a JSON error, the exception of a traceback, or else its start."""
    text = _find_error_message(_parse_structured(text)) or text
    text = text.removesuffix(_RETRY_PROMPT)
    if repeated := _REPEATED_CALL.match(text[:_MAX_JSON_CHARS]):
        text = text[repeated.end() :]
    if "Traceback (most recent call last)" in text:
        text = find_crash_line(text[-_MAX_TRACEBACK_CHARS:])
    line = " ".join(text[: _MAX_LINE_CHARS * 4].split())
    return line[:_MAX_LINE_CHARS] or "(no text)"


def _find_error_message(document: object) -> str | None:
    """Return the message in a JSON error, after its code if it has one."""
    fields = as_dict(as_dict(document).get("error")) or as_dict(document)
    candidates = (optional_str(fields.get(key)) for key in ("error", *_MESSAGE_KEYS, "result", "output"))
    message = next(filter(None, candidates), None)
    code = _first_value(fields, "code", "errcode", "status_code")
    if message and isinstance(code, int | str):
        return f"{code}: {message}"
    return message


def find_crash_line(stderr: str) -> str:
    """Return the line in which a crashing program says why. It may not be the last, as with Node.js."""
    lines = [line.strip() for line in stderr.splitlines() if line.strip()]
    if not lines:
        return ""
    exceptions = filter(_EXCEPTION_LINE.match, reversed(lines))
    return next(exceptions, lines[-1])[:_MAX_LINE_CHARS]


def classify_tool_error(error: str) -> FindingClass:
    """Choose a finding's class from the words of an error."""
    if _RETRYABLE.search(error):
        return "retryable"
    if _FATAL.search(error):
        return "fatal"
    return "strategy"


def was_declined(error: str) -> bool:
    """Whether a tool that works turned a request down, as with "a delivered order cannot be cancelled"."""
    if _RETRYABLE.search(error) or _BROKE_DOWN.search(error):
        return False
    return bool(_BROKE_A_RULE.search(error))


def may_have_succeeded(error: str) -> bool:
    """Whether a call with this error may have taken effect all the same, as after a timeout."""
    return bool(_OUTCOME_UNKNOWN.search(error))


def _parse_structured(text: str) -> Any:
    """Parse a JSON object or string, or a dict as Python prints it. Return None for any other text."""
    if len(text) >= _MAX_JSON_CHARS:
        return None
    start = text.lstrip()
    if start.startswith("{'"):
        return parse_python_literal(text)
    if start.startswith(("{", '"')):
        return jsontext.loads_or_none(text)
    return None


def parse_python_literal(source: str) -> Any:
    """Parse a Python literal without running anything. Return None if it is not one."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.literal_eval(source.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return None

"""Reads from a request how the calls of the reply before it ended. Older results are echoes, and are passed over.

Tells from the history whether a tool failed.

Few APIs have a flag for it, so the rest is a guess from how a result begins. What it contains further on never counts:
a search result may well be about errors.

Tool calls and results that an agent writes as plain text, as smolagents and ReAct prompts do.
"""

import ast
import re
import warnings
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from playhead.analysis.digests import label
from playhead.analysis.linking.clues import NewContent, id_key
from playhead.analysis.linking.index import OpenCall
from playhead.schemas import jsontext
from playhead.schemas.apis import Api
from playhead.schemas.jsontext import loads_or_none
from playhead.schemas.messages import Message, ToolCallPart, ToolResultPart
from playhead.schemas.readings import ResultFact
from playhead.schemas.runs import Class
from playhead.schemas.settings import Rules, matches
from playhead.wire.providers.base import Prompt
from playhead.wire.providers.registry import DIALECTS
from playhead.wire.requests import read_each
from playhead.wire.values import arguments, obj, objects, text, word

_LONGEST_CALLS = 100_000
_CALL_ID = re.compile(r"\s*(?:Call id: \S+\s*)?")
_RETRY_PLEA = "\nNow let's retry"
_LAST_CHANCE = "Based on the above, please provide an answer to the following user task"
# smolagents joins user messages in a row, so these prompts of its own can follow a result.
_NEXT_PROMPT = re.compile(rf"\n(?:{_LAST_CHANCE}|Now write your updated facts below|New task:\n)")
CODE_TOOL = "python_interpreter"


class TextResult(NamedTuple):
    observation: str | None
    error: str | None


def report_in(told: str) -> TextResult | None:
    """What a user message says came of the calls before it, if that is what it says."""
    told = _NEXT_PROMPT.split(_CALL_ID.sub("", told, count=1), 1)[0]
    if told.startswith("Error:"):
        return TextResult(None, told.removeprefix("Error:").partition(_RETRY_PLEA)[0].strip())
    if not told.startswith("Observation:"):
        return None
    observed = told.removeprefix("Observation:")
    before, mark, error = observed.rpartition("Error:\n")
    if mark and _RETRY_PLEA in error:
        return TextResult(re.sub(r"Call id: \S+\s*\Z", "", before).strip(), error.partition(_RETRY_PLEA)[0].strip())
    return TextResult(observed.strip(), None)


def is_out_of_steps(told: str) -> bool:
    return _LAST_CHANCE in told


def answers_in_code(reply: str) -> bool:
    """A code agent's last block is never echoed, so that it ran is known only from the silence after it."""
    return "final_answer(" in reply and ("<code>" in reply or "```" in reply)


def blamed_call(error: str) -> ToolCallPart | None:
    found = re.match(r"Error executing tool '([^']+)' with arguments (\{.*?\}): ", error[:_LONGEST_CALLS])
    given = python_literal(found[2]) if found else None
    return ToolCallPart(None, found[1], given) if found and _is_json(given) else None


def _is_json(value: Any) -> bool:
    try:
        return bool(jsontext.loads(jsontext.canonical(value)) == value)
    except (TypeError, ValueError, RecursionError):
        return False


def listed_calls(echo: str) -> list[ToolCallPart]:
    """smolagents ends its echo of a reply with the calls that it made of it, as a Python list."""
    _, mark, listed = echo.rpartition("Calling tools:\n")
    calls = objects(python_literal(listed)) if mark and len(listed) <= _LONGEST_CALLS else []
    functions = ((word(call.get("id")), obj(call.get("function"))) for call in calls)
    return [
        ToolCallPart(id, text(one.get("name")), one.get("arguments")) for id, one in functions if one and _is_json(one)
    ]


def python_literal(source: str) -> Any:
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.literal_eval(source.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return None


def last_action(transcript: str) -> tuple[ToolCallPart, str] | None:
    """The last "Action: … Action Input: … Observation: …" of a ReAct prompt."""
    before, mark, observed = transcript.rpartition("\nObservation:")
    thought, _, given = before.rpartition("\nAction Input:")
    _, is_named, name = thought.rpartition("Action:")
    if not (mark and is_named and re.fullmatch(r"[^\n]{1,100}", name.strip())):
        return None
    return ToolCallPart(None, name.strip(), arguments(given.strip())), observed.strip().removesuffix("Thought:").strip()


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
        text = find_crash_line(text[-_LONGEST_SEARCHED:])
    return " ".join(text[: _LONGEST_LINE * 4].split())[:_LONGEST_LINE] or "(no text)"


def _message_in(document: object) -> str | None:
    """With its code, if it has one."""
    fields = obj(obj(document).get("error")) or obj(document)
    said = next(filter(None, (word(fields.get(key)) for key in ("error", *_MESSAGE_KEYS, "result", "output"))), None)
    code = next(filter(None, (fields.get(key) for key in ("code", "errcode", "status_code"))), None)
    return f"{code}: {said}" if said and isinstance(code, int | str) else said


def find_crash_line(stderr: str) -> str:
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


_KEPT_WITH_THE_STEP = 200  # characters; the rest of a result is in its piece, and is not stored twice
_KEPT_OF_AN_ERROR = 1000


def call_digest(call: ToolCallPart) -> bytes:
    return Message("assistant", (call,)).gist.actions[0][:6]


def result_digest(result: ToolResultPart) -> str:
    return label(result.text, *(media.data or media.url for media in result.media))


def results_in(
    prompt: Prompt, news: NewContent, asked: Sequence[OpenCall], rules: Rules
) -> tuple[tuple[ResultFact, ...], tuple[int, ...]]:
    """The new results, and the places of the asked calls that were passed over."""
    echoed = [call for message in (*news.echo, *news.messages) for call in message.calls]
    told = [result for message in news.messages for result in message.results]
    if not told and not echoed and (in_prose := _in_prose(news, asked, rules)):
        return in_prose, ()
    unseen = {call.id for call in asked if call.id} - {id_key(result.call_id or "") for result in told}
    if unseen and not news.intact:  # the client has put turns of its own behind them
        told += [one for message in prompt.messages for one in message.results if id_key(one.call_id or "") in unseen]
    open_calls, pieces, results = _OpenCalls(asked), _pieces_of(prompt, told), []
    for result, call in zip(told, _calls_of(told, echoed), strict=True):
        index = open_calls.take(result, call)
        name = asked[index].name if index is not None else result.name or (call.name if call else "")
        read = _read(result, name, index, call, rules)
        if piece := pieces.get(id(result)):
            kept = _KEPT_OF_AN_ERROR if read.error else _KEPT_WITH_THE_STEP
            read = replace(read, text=result.text[:kept], piece=piece.hex())
        results.append(read)
    # A reply that came back as plain text may have had its answer in any form.
    expects_results = bool(told or echoed) or (news.intact and not news.echo)
    return tuple(results), tuple(open_calls.left) if expects_results else ()


def complaint_in(news: NewContent) -> str | None:
    """An error in prose that is about no call: the agent could not make one of the reply."""
    report = report_in("\n".join(message.text for message in news.messages if message.role == "user"))
    return error_line(report.error) if report and report.error and news.intact else None


def whole_text(result: ResultFact, api: Api | None, pieces: Mapping[bytes, bytes]) -> str | None:
    """Only the start, if its piece is not among these."""
    piece = pieces.get(bytes.fromhex(result.piece)) if result.piece and api else None
    for read_item in DIALECTS[api].fields.values() if piece and api else ():
        messages = (item for item in read_each(read_item, loads_or_none(piece or b"")) if isinstance(item, Message))
        for found in (one for message in messages for one in message.results):
            if result_digest(found) == result.digest:
                return found.text
    return result.text


def _read(result: ToolResultPart, name: str, index: int | None, call: ToolCallPart | None, rules: Rules) -> ResultFact:
    error, guess = failure_in(result, rules.tool(name).error_pattern) or (None, False)
    read = ResultFact(call=index, text=result.text, digest=result_digest(result), error=error, guess=guess)
    if index is not None:
        return read
    return replace(read, call_id=result.call_id, name=name, arguments=call.arguments if call else None)


def _pieces_of(prompt: Prompt, results: Sequence[ToolResultPart]) -> dict[int, bytes]:
    """For each long result, the hash of the piece that it stands in."""
    wanted = {id(result) for result in results if len(result.text) > _KEPT_WITH_THE_STEP}
    found: dict[int, bytes] = {}
    for hash, items in reversed(prompt.by_piece.items()):
        if len(found) == len(wanted):
            break
        there = (id(result) for item in items if isinstance(item, Message) for result in item.results)
        found |= dict.fromkeys(wanted.intersection(there), hash)
    return found


def _calls_of(results: Sequence[ToolResultPart], echoed: Sequence[ToolCallPart]) -> list[ToolCallPart | None]:
    """The call that each result answers, as the request itself has it."""
    waiting: defaultdict[Hashable, deque[ToolCallPart]] = defaultdict(deque)
    for call in echoed:
        waiting[call.id or (call.name,)].append(call)
    queues = (waiting[result.call_id] or waiting[result.name,] for result in results)
    calls = [queue.popleft() if queue else None for queue in queues]
    # With no ids at all, and a name that is no tool's, only the order is left.
    return list(echoed) if len(results) == len(echoed) and not any(calls) else calls


class _OpenCalls:
    """Clients rename ids, some servers give all calls the same one, and Gemini gives none."""

    def __init__(self, calls: Sequence[OpenCall]) -> None:
        self.left = dict.fromkeys(range(len(calls)))
        self._by_sign: defaultdict[Hashable, deque[int]] = defaultdict(deque)
        for index, call in enumerate(calls):
            for sign in (call.id, call.digest, call.name, None):
                self._by_sign[sign].append(index)

    def take(self, result: ToolResultPart, call: ToolCallPart | None) -> int | None:
        signs: list[Hashable] = [id_key(result.call_id)] if result.call_id else []
        signs += [call_digest(call), call.name] if call else [result.name]  # with no name either, by its place
        for queue in (self._by_sign[sign] for sign in signs):
            while queue:
                if (index := queue.popleft()) in self.left:
                    del self.left[index]
                    return index
        return None


def _in_prose(news: NewContent, asked: Sequence[OpenCall], rules: Rules) -> tuple[ResultFact, ...]:
    echo = "\n".join(message.text for message in news.echo)
    told = "\n".join(message.text for message in news.messages if message.role == "user")
    if not asked and (action := last_action(f"{echo}\n{told}")) and (news.echo or news.intact):
        return (_read(ToolResultPart(None, action[1]), action[0].name, None, action[0], rules),)
    if not (report := report_in(told)):
        return ()
    listed = [] if asked else listed_calls(echo)
    names = [call.name for call in asked] or [call.name for call in listed]
    culprit, places = blamed_call(report.error or ""), range(len(names))
    blamed = [place for place, call in enumerate(asked) if culprit and call.digest == call_digest(culprit)]
    blamed = blamed or [place for place in places if f"'{names[place]}'" in (report.error or "")[:300]] or [*places]
    results = []
    for place, name in enumerate(names):
        index, call = (place, None) if asked else (None, listed[place])
        failed = report.error is not None and place in blamed
        said = report.error if failed else report.observation  # one text for all the calls, which cannot be split
        result = _read(ToolResultPart(call.id if call else None, said or "", is_error=failed), name, index, call, rules)
        if not failed and (said is None or len(names) > 1):
            result = replace(result, text=said, error=None, guess=False)
        results.append(replace(result, guess=True) if failed and len(blamed) > 1 else result)
    return tuple(results)


last_words = find_crash_line  # TEMP-ALIAS

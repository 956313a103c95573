"""Extracts a request's tool results, and matches them to the tool calls of its parent step.

Only the new part of a request is read, so a result that later requests repeat is found once. A result is matched to
its call by id, then by name and arguments, then by name, and then by order.

Some agents write calls and results as plain text. The forms of smolagents ("Calling tools:", "Observation:") and of
ReAct prompts ("Action:", "Action Input:") are read too.
"""

import re
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from playhead.analysis.digests import short_hash
from playhead.analysis.linking.clues import NewContent, call_id_key
from playhead.analysis.linking.index import OpenCall
from playhead.analysis.reading.tool_errors import CalledTool, parse_python_literal, read_outcome, summarize_error
from playhead.analysis.shell.commands import find_searches
from playhead.schemas import jsontext
from playhead.schemas.messages import Api, Message, ToolCallPart, ToolResultPart
from playhead.schemas.readings import ResultFact
from playhead.schemas.settings import Rules
from playhead.wire import values
from playhead.wire.neutral import Prompt
from playhead.wire.providers.registry import get_provider

# The rest of a result is in the stored piece of its request, and is not stored twice.
_MAX_STORED_RESULT_CHARS = 200
_MAX_STORED_ERROR_CHARS = 1000

# The wording of smolagents.
CODE_TOOL = "python_interpreter"
_MAX_CALL_LIST_CHARS = 100_000
_CALL_ID_PREFIX = re.compile(r"\s*(?:Call id: \S+\s*)?")
_FAILED_CALL = re.compile(r"Error executing tool '([^']+)' with arguments (\{.*?\}): ")
_RETRY_PROMPT = "\nNow let's retry"
_OUT_OF_STEPS_PROMPT = "Based on the above, please provide an answer to the following user task"
# smolagents joins consecutive user messages, so any of its own prompts can follow a result.
_NEXT_PROMPT = re.compile(rf"\n(?:{_OUT_OF_STEPS_PROMPT}|Now write your updated facts below|New task:\n)")


class ResultRules(NamedTuple):
    """What decides whether the results in a request are failures."""

    rules: Rules
    flagging_tools: Collection[str] = ()  # the tools whose every failure the client flags

    def describe(self, name: str, searches: tuple[int, ...]) -> CalledTool:
        return CalledTool(name, self.rules.tool(name).error_pattern, searches, name in self.flagging_tools)


def read_results(
    prompt: Prompt, new: NewContent, open_calls: Sequence[OpenCall], rules: ResultRules
) -> tuple[tuple[ResultFact, ...], tuple[int, ...]]:
    """Return a request's new results, and the positions of the parent's calls that the request leaves unanswered."""
    echoed_calls: list[ToolCallPart] = []
    for message in (*new.echo, *new.messages):
        echoed_calls += message.calls
    results = _list_results(new.messages)
    has_tool_parts = bool(results or echoed_calls)
    if not has_tool_parts:
        text_results = _read_text_results(new, open_calls, rules)
        if text_results:
            return text_results, ()
    if not new.is_history_intact:
        results += _find_earlier_results(prompt, open_calls, results)

    unmatched = _UnmatchedCalls(open_calls)
    pieces = _locate_long_results(prompt, results)
    facts = []
    for result, call in zip(results, _pair_with_calls(results, echoed_calls), strict=True):
        position = unmatched.take(result, call)
        if position is None:
            fact = _read_unrequested_result(result, call, rules)
        else:
            open_call = open_calls[position]
            fact = _read_result(result, rules.describe(open_call.name, open_call.searches), position)
        if piece := pieces.get(id(result)):
            limit = _MAX_STORED_ERROR_CHARS if fact.error else _MAX_STORED_RESULT_CHARS
            fact = replace(fact, text=result.text[:limit], piece=piece.hex())
        facts.append(fact)

    # If the response came back as plain text, its results may not be recognized, so no call counts as unanswered.
    if results or echoed_calls or (new.is_history_intact and not new.echo):
        return tuple(facts), tuple(unmatched.positions)
    return (), ()


def _list_results(messages: Sequence[Message]) -> list[ToolResultPart]:
    results: list[ToolResultPart] = []
    for message in messages:
        results += message.results
    return results


def _find_earlier_results(
    prompt: Prompt, open_calls: Sequence[OpenCall], found: Sequence[ToolResultPart]
) -> list[ToolResultPart]:
    """Search the whole history for the missing results, in case the client has put turns of its own after them."""
    missing = {call.id_key for call in open_calls if call.id_key}
    missing -= {call_id_key(result.call_id or "") for result in found}
    if not missing:
        return []
    return [result for result in _list_results(prompt.messages) if call_id_key(result.call_id or "") in missing]


def _read_result(result: ToolResultPart, tool: CalledTool, position: int | None) -> ResultFact:
    return replace(read_outcome(result, tool), call=position, digest=_result_digest(result))


def _read_unrequested_result(result: ToolResultPart, call: ToolCallPart | None, rules: ResultRules) -> ResultFact:
    """Read the result of a call that no recorded response showed. The fact must then describe the call too."""
    call = call or ToolCallPart(None, "", None)
    name = result.name or call.name
    fact = _read_result(result, rules.describe(name, find_searches(name, call.arguments)), None)
    return replace(fact, call_id=result.call_id, name=name, arguments=call.arguments)


def call_digest(call: ToolCallPart) -> bytes:
    """Hash a call's name and arguments."""
    return Message("assistant", (call,)).digest.actions[0][:6]


def _result_digest(result: ToolResultPart) -> str:
    return short_hash(result.text, *(media.data or media.url for media in result.media))


def _pair_with_calls(results: Sequence[ToolResultPart], calls: Sequence[ToolCallPart]) -> list[ToolCallPart | None]:
    """For each result, find the call in the same request that it answers."""
    by_id: defaultdict[str | None, deque[ToolCallPart]] = defaultdict(deque)
    by_name: defaultdict[str | None, deque[ToolCallPart]] = defaultdict(deque)
    for call in calls:
        if call.id:
            by_id[call.id].append(call)
        else:
            by_name[call.name].append(call)
    paired: list[ToolCallPart | None] = []
    for result in results:
        queue = by_id[result.call_id] or by_name[result.name]
        paired.append(queue.popleft() if queue else None)
    if len(results) == len(calls) and not any(paired):  # neither ids nor names match, so only the order is left
        return list(calls)
    return paired


class _UnmatchedCalls:
    """The parent's calls that have no result yet.

    Ids alone are not enough: clients rename them, some servers give every call the same id, and some give no ids.
    """

    def __init__(self, calls: Sequence[OpenCall]) -> None:
        self.positions = dict.fromkeys(range(len(calls)))
        self._by_clue: defaultdict[Hashable, deque[int]] = defaultdict(deque)
        for position, call in enumerate(calls):
            # Every call is also filed under None, which a result with no name looks up. That matches by order.
            for clue in (call.id_key, call.digest, call.name, None):
                self._by_clue[clue].append(position)

    def take(self, result: ToolResultPart, call: ToolCallPart | None) -> int | None:
        """Remove and return the position of the call that a result answers.

        `call` is the request's copy of that call.
        """
        clues: list[Hashable] = []
        if result.call_id:
            clues.append(call_id_key(result.call_id))
        if call:
            clues += [call_digest(call), call.name]
        else:
            clues.append(result.name)
        for clue in clues:
            queue = self._by_clue[clue]
            while queue:
                position = queue.popleft()
                if position in self.positions:
                    del self.positions[position]
                    return position
        return None


# Long results


def _locate_long_results(prompt: Prompt, results: Sequence[ToolResultPart]) -> dict[int, bytes]:
    """Map the `id()` of each long result to the hash of the stored piece that contains it."""
    wanted = {id(result) for result in results if len(result.text) > _MAX_STORED_RESULT_CHARS}
    pieces: dict[int, bytes] = {}
    for piece_hash, items in reversed(prompt.by_piece.items()):
        if len(pieces) == len(wanted):
            break
        for result in _list_results([item for item in items if isinstance(item, Message)]):
            if id(result) in wanted:
                pieces[id(result)] = piece_hash
    return pieces


def load_full_result(result: ResultFact, api: Api | None, pieces: Mapping[bytes, bytes]) -> str | None:
    """Return a result's whole text. If its piece is not in `pieces`, return the start that was stored."""
    if not result.piece or not api:
        return result.text
    piece = pieces.get(bytes.fromhex(result.piece))
    if not piece:
        return result.text
    provider = get_provider(api)
    for field in provider.prompt_fields:  # a piece does not record which field it came from
        items = provider.parse_field(field, jsontext.loads_or_none(piece))
        for candidate in _list_results([item for item in items if isinstance(item, Message)]):
            if _result_digest(candidate) == result.digest:
                return candidate.text
    return result.text


# Calls and results in plain text


class TextResult(NamedTuple):
    """What a user message says about the calls before it. One text covers all the calls of a turn."""

    observation: str | None
    error: str | None


def _read_text_results(new: NewContent, open_calls: Sequence[OpenCall], rules: ResultRules) -> tuple[ResultFact, ...]:
    echo = "\n".join(message.text for message in new.echo)
    user_text = _join_user_text(new)
    if not open_calls and (new.echo or new.is_history_intact):
        action = _parse_last_action(f"{echo}\n{user_text}")
        if action:
            call, observation = action
            return (_read_unrequested_result(ToolResultPart(None, observation), call, rules),)

    report = _parse_text_result(user_text)
    if not report:
        return ()
    listed = [] if open_calls else _parse_listed_calls(echo)
    names = [call.name for call in open_calls] or [call.name for call in listed]
    failed = _find_failed_calls(report.error, names, open_calls)
    facts = []
    for position, name in enumerate(names):
        has_failed = position in failed
        text = report.error if has_failed else report.observation
        result = ToolResultPart(None, text or "", is_error=has_failed)
        if open_calls:
            fact = _read_result(result, rules.describe(name, open_calls[position].searches), position)
        else:
            fact = _read_unrequested_result(replace(result, call_id=listed[position].id), listed[position], rules)
        if has_failed:
            fact = replace(fact, guess=len(failed) > 1)
        elif text is None or len(names) > 1:  # a shared text cannot show which of the calls went wrong
            fact = replace(fact, text=text, error=None, guess=False, commands=())
        facts.append(fact)
    return tuple(facts)


def _find_failed_calls(error: str | None, names: Sequence[str], open_calls: Sequence[OpenCall]) -> list[int]:
    """Return the positions of the calls that an error is about: those it quotes, or those it names, or all."""
    if error is None:
        return []
    if quoted := _parse_failed_call(error):
        positions = [position for position, call in enumerate(open_calls) if call.digest == call_digest(quoted)]
        if positions:
            return positions
    named = [position for position, name in enumerate(names) if f"'{name}'" in error[:300]]
    return named or list(range(len(names)))


def find_parse_error(new: NewContent) -> str | None:
    """Return the error in a request that has no results, which means that the agent could not parse the response."""
    report = _parse_text_result(_join_user_text(new))
    if report and report.error and new.is_history_intact:
        return summarize_error(report.error)
    return None


def is_text_result(user_text: str) -> bool:
    """Whether a user message has the form in which an agent reports a tool's result."""
    return _parse_text_result(user_text) is not None


def is_out_of_steps(user_text: str) -> bool:
    """Whether smolagents has reached its step limit and is asking for a last answer."""
    return _OUT_OF_STEPS_PROMPT in user_text


def has_final_answer_code(response_text: str) -> bool:
    """Whether a code agent's response ends the run. No later request reports that this last code ran."""
    return "final_answer(" in response_text and ("<code>" in response_text or "```" in response_text)


def _join_user_text(new: NewContent) -> str:
    return "\n".join(message.text for message in new.messages if message.role == "user")


def _parse_text_result(text: str) -> TextResult | None:
    """Parse a message that begins with "Observation:" or "Error:"."""
    text = _CALL_ID_PREFIX.sub("", text, count=1)
    text = _NEXT_PROMPT.split(text, 1)[0]
    if text.startswith("Error:"):
        return TextResult(None, _strip_retry_prompt(text.removeprefix("Error:")))
    if not text.startswith("Observation:"):
        return None
    text = text.removeprefix("Observation:")
    observation, separator, error = text.rpartition("Error:\n")
    if separator and _RETRY_PROMPT in error:
        observation = re.sub(r"Call id: \S+\s*\Z", "", observation)
        return TextResult(observation.strip(), _strip_retry_prompt(error))
    return TextResult(text.strip(), None)


def _strip_retry_prompt(error: str) -> str:
    return error.partition(_RETRY_PROMPT)[0].strip()


def _parse_failed_call(error: str) -> ToolCallPart | None:
    match = _FAILED_CALL.match(error[:_MAX_CALL_LIST_CHARS])
    if not match:
        return None
    arguments = parse_python_literal(match[2])
    return ToolCallPart(None, match[1], arguments) if _is_json(arguments) else None


def _parse_listed_calls(echo: str) -> list[ToolCallPart]:
    """Parse the Python list of calls that smolagents appends to its echo of a response."""
    _, separator, source = echo.rpartition("Calling tools:\n")
    if not separator or len(source) > _MAX_CALL_LIST_CHARS:
        return []
    calls = []
    for call in values.as_dicts(parse_python_literal(source)):
        function = values.as_dict(call.get("function"))
        if function and _is_json(function):
            name = values.as_str(function.get("name"))
            calls.append(ToolCallPart(values.optional_str(call.get("id")), name, function.get("arguments")))
    return calls


def _is_json(value: Any) -> bool:
    """Whether a Python value survives being stored as JSON, which a set or bytes would not."""
    try:
        return bool(jsontext.loads(jsontext.canonical(value)) == value)
    except (TypeError, ValueError, RecursionError):
        return False


def _parse_last_action(text: str) -> tuple[ToolCallPart, str] | None:
    """Parse the last "Action: ... Action Input: ... Observation: ..." of a ReAct prompt into a call and its result."""
    action, has_observation, observation = text.rpartition("\nObservation:")
    thought, _, arguments = action.rpartition("\nAction Input:")
    _, has_name, name = thought.rpartition("Action:")
    name = name.strip()
    if not has_observation or not has_name or not re.fullmatch(r"[^\n]{1,100}", name):
        return None
    call = ToolCallPart(None, name, values.parse_arguments(arguments.strip()))
    return call, observation.strip().removesuffix("Thought:").strip()

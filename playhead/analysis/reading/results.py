"""Reads from a request how the calls of the reply before it ended. Older results are echoes, and are passed over."""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence

from msgspec.structs import replace

from playhead.analysis.digests import label
from playhead.analysis.linking.clues import id_key
from playhead.analysis.linking.echoes import NewContent
from playhead.analysis.linking.endings import OpenCall
from playhead.analysis.reading import prose
from playhead.analysis.reading.tool_errors import error_line, failure_in
from playhead.schemas.apis import Api
from playhead.schemas.config import Rules
from playhead.schemas.jsontext import loads_or_none
from playhead.schemas.messages import Message, ToolCallPart, ToolResultPart
from playhead.schemas.readings import ResultFact
from playhead.wire.apis import DIALECTS
from playhead.wire.dialect import Prompt
from playhead.wire.prompts import read_each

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
    report = prose.report_in("\n".join(message.text for message in news.messages if message.role == "user"))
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
    if not asked and (action := prose.last_action(f"{echo}\n{told}")) and (news.echo or news.intact):
        return (_read(ToolResultPart(None, action[1]), action[0].name, None, action[0], rules),)
    if not (report := prose.report_in(told)):
        return ()
    listed = [] if asked else prose.listed_calls(echo)
    names = [call.name for call in asked] or [call.name for call in listed]
    culprit, places = prose.blamed_call(report.error or ""), range(len(names))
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

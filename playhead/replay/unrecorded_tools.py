"""Holds back a model's reply that leads to a tool with side effects, if the tool has since lost its hook.

The agent would run such a tool for real. A hook announces itself when it is put on its function, and `playhead mcp`
shows itself with its handshake. The tape says whether that had happened by the time of the reply.

Which tools a replay would really run again, since no hook or recorded server stands before them.

It is worked out before the command starts. In doubt, a tool counts as running.

Which tools change something, and so must neither run again unasked nor change their order.
"""

import asyncio
import bisect
import enum
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple
from urllib.parse import urlsplit

from playhead.analysis.formatting import clipped, listed
from playhead.analysis.linking.clues import name_fit, place_fit, words_of
from playhead.config.validate import nearest
from playhead.proxy.addressing import OWN_ROUTES
from playhead.replay.matching.calls import RecordedCall, RecordedCalls
from playhead.schemas import headers as own_headers
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import HOOK, header
from playhead.schemas.runs import Step, ToolUse
from playhead.schemas.settings import Rules
from playhead.wire import mcp

# The shell and edit tools of Claude Code, Codex, Gemini CLI, OpenCode, Cline, Cursor and OpenHands, and the providers'.
_CODING_TOOLS = frozenset(
    {"bash", "powershell", "shell", "shell_command", "local_shell", "exec_command", "write_stdin", "unified_exec"}
    | {"run_shell_command", "execute_bash", "execute_command", "run_terminal_cmd", "terminal", "execute_ipython_cell"}
    | {"edit", "multiedit", "write", "notebookedit", "apply_patch", "patch", "replace", "write_file", "edit_file"}
    | {"write_to_file", "replace_in_file", "apply_diff", "search_replace", "delete_file", "file_editor"}
    | {"str_replace_editor", "str_replace_based_edit_tool", "str_replace", "create_file", "move_file"}
    | {"run_command", "run_shell", "run_in_terminal", "insert_edit_into_file", "replace_string_in_file"}
)


def has_side_effects(name: str, rules: Rules) -> bool:
    """By the tool's setting. With none, a coding agent's shell and edit tools have them."""
    setting = rules.tool(name).side_effects
    if setting is not None:
        return setting
    return name.lower().rpartition("__")[2] in _CODING_TOOLS  # an MCP tool is named as in mcp__files__write_file


_UNLED = "no variable leads to %s, so the tape cannot answer for that service. Add --via VAR=NAME."
_REDIRECTS = "the tape redirects to %s, and a client that follows that leaves the tape"


class _Why(enum.Enum):
    UNTAPED = "the tape cannot answer for these tools, so they really run again: %s"
    INNER = "these tools really run again, unless they were called from within a tool that the tape answers for: %s"
    HTTP = "these tools' own code runs again, and their recorded HTTP calls are answered from the tape: %s"
    RENAMED = "these tools were recorded under a shorter name, and really run again if that is only a helper's: %s"


class _Exposed(NamedTuple):
    name: str
    why: _Why
    taped_as: str | None = None


class UnrecordedTools:
    """`unled` are the upstreams to which no variable leads."""

    def __init__(self, takes: RecordedCalls, unled: Collection[str]) -> None:
        self._takes = takes
        self._unled = unled
        self._redirected = {take: place for take in takes.all if (place := redirect_of(take))}
        self._answered = set(self._answered_tools())
        found = (self._exposed(step, step.tool) for step in takes.steps if step.tool)
        self._tools = list(dict.fromkeys(filter(None, found)))

    def warnings(self) -> list[str]:
        said = [(why.value, [tool.name for tool in self._tools if tool.why is why]) for why in _Why]
        said += [(_UNLED, list(self._unled)), (_REDIRECTS, list(self._redirected.values()))]
        return [text % ", ".join(clipped(name, 100) for name in dict.fromkeys(names)) for text, names in said if names]

    def live_warnings(self, rules: Rules) -> list[str]:
        known = dict.fromkeys([*rules.tools, *self._takes.offered_tools()])
        acting = [name for name in known if has_side_effects(name, rules)]
        return [f"once live, a call of {listed(acting)} that no tape or mock answers really runs"] if acting else []

    def check_live_tools(self, names: Collection[str]) -> None:
        known = self._on_the_wire()
        for name in (name for name in names if name not in known):
            near = nearest(name, known, "such tools")
            raise PlayheadError(f"--live-tool {name}: the tape answers for no tool of that name. {near}")

    def _on_the_wire(self) -> list[str]:
        carried = (step.tool.name for step in self._takes.steps if step.tool and step.tool.exchanges)
        return sorted({*carried, *(name for name, _ in self._answered)})

    def check_mocks(self, mocked: Collection[str], rules: Rules, allowed: Collection[str]) -> list[str]:
        """Returns warnings. Of a tool that was never called, the tape cannot show whether it has a hook."""
        carried = self._on_the_wire()
        for tool in self._tools:
            if tool.name in mocked and tool.name not in carried and tool.why is _Why.UNTAPED:
                raise PlayheadError(
                    f"{clipped(tool.name, 100)} cannot be mocked: it runs inside the agent's process, where Playhead "
                    "does not see it. Put the hook @playhead.tool on it and record again, "
                    "or leave out the command and add --model."
                )
        unsure = [
            name
            for name in dict.fromkeys(mocked)
            if not any(_is_surely(name, *one) for one in self._answered) and name not in carried
        ]
        for name in (name for name in unsure if has_side_effects(name, rules) and name not in allowed):
            raise PlayheadError(
                f"the replay was not started: {name} has side effects, and the tape does not show that its mock can "
                f"stand before it. If it has @playhead.tool, add --allow-tool {name}."
            )
        return (
            [f"the tape shows no hook or MCP server for {listed(unsure)}, and only with one does a mock hold"]
            if unsure
            else []
        )

    def check_side_effects(self, rules: Rules, allowed: Collection[str]) -> None:
        if acting := list(dict.fromkeys(tool.name for tool in self._tools if _acts(tool, rules, allowed))):
            flags = " ".join(f"--allow-tool {clipped(name, 100)}" for name in acting)
            raise PlayheadError(
                f"the replay was not started: {listed(acting)} would really run again, with side effects. "
                f"Record the run again with @playhead.tool or `playhead mcp` on it, or add {flags}."
            )

    def check_cut_off_tools(self, rules: Rules, allowed: Collection[str]) -> None:
        """A fork runs a call that never ended again, though it may have had its effect."""
        for take in self._takes.all:
            acting = sorted(name for name in take.names if has_side_effects(name, rules))
            if take.is_unfinished and acting and take.names.isdisjoint(allowed):
                raise PlayheadError(
                    f"the replay was not started: {acting[0]} was cut off in step {take.n}, and may have had its "
                    f"effect. Add --allow-tool {acting[0]} to run it again, or --mock {acting[0]}=TEXT to skip it."
                )

    def _exposed(self, step: Step, tool: ToolUse) -> _Exposed | None:
        asker, carriers = self._takes.by_id.get(step.parent or ""), [self._takes.by_id[id] for id in tool.exchanges]
        running = _Exposed(tool.name, _Why.INNER if asker and asker.inside else _Why.UNTAPED)
        if not carriers:  # a framework turns bad arguments down before they reach the hook or the server
            may_have_stopped = step.error or tool.state != "returned"
            return None if may_have_stopped and any(_is_surely(tool.name, *one) for one in self._answered) else running
        if any(take in self._redirected or take.exchange.upstream in self._unled for take in carriers):
            return running
        if (taped_as := carriers[0].tool) is None:
            return _Exposed(tool.name, _Why.HTTP)
        is_itself = _is_surely(tool.name, taped_as, carriers[0].exchange.upstream)
        return None if is_itself else _Exposed(tool.name, _Why.RENAMED, taped_as)

    def _answered_tools(self) -> Iterator[tuple[str, str]]:
        """Each name that a hook or a recorded server stands before, with its upstream."""
        for take in (take for take in self._takes.all if take.exchange.upstream not in self._unled):
            upstream, response = take.exchange.upstream, take.exchange.response
            if take.tool is not None:
                yield take.tool, upstream
            elif response and take.rpc and take.rpc.method == mcp.LIST:
                yield from ((tool.name, upstream) for tool in mcp.tools_in(response.body))


def _is_surely(asked: str, taped: str, upstream: str) -> bool:
    """`mcp__trip__hotel` and `trip_hotel` are the server's `hotel`. `book_hotel` may be a function that calls that."""
    words, own = words_of(asked), words_of(taped)
    if words == own or not name_fit(words, own):
        return words == own
    separators = "/" if upstream == OWN_ROUTES else "/.:-"
    is_set_off = re.search(rf"(?:__|[{separators}]){re.escape(taped)}$", asked) is not None
    return is_set_off or bool(place_fit(words.removesuffix(own), words_of(f"mcp {upstream}")))


def _acts(tool: _Exposed, rules: Rules, allowed: Collection[str]) -> bool:
    """A setting also holds under a framework's prefix, unless the whole name has one of its own."""
    if tool.name in allowed or rules.tool(tool.name).side_effects is False:
        return False
    if tool.why is not _Why.HTTP and has_side_effects(tool.name, Rules()):
        return True
    marked = (key for key, settings in rules.tools.items() if settings.side_effects and key not in allowed)
    return any(key != tool.taped_as and words_of(tool.name).endswith(words_of(key)) for key in marked)


def redirect_of(take: RecordedCall) -> str | None:
    response = take.exchange.response
    try:
        is_one = response and response.status // 100 == 3
        return urlsplit(header(response.headers, "location") or "").netloc if response and is_one else None
    except ValueError:
        return None


_PATIENCE_SECONDS = 5.0  # for a process that starts beside the agent, since a replay's replies come at once
_LOOK_SECONDS = 0.02


class LostHooks:
    def __init__(self, takes: Sequence[RecordedCall], rules: Rules, allowed: Collection[str]) -> None:
        self.hooks: Collection[str] = ()  # the names of those that have announced themselves
        self.servers: set[str] = set()  # the upstreams that have been spoken to
        self._due_after: defaultdict[RecordedCall, list[RecordedCall]] = defaultdict(list)
        replies = sorted((take for take in takes if take.step and take.step.api and not take.inside), key=_end)
        first_contact = {take.exchange.upstream: take.exchange.started_at for take in reversed(takes)}
        for take in takes:
            acts = any(has_side_effects(name, rules) for name in take.names) and take.names.isdisjoint(allowed)
            if not (acts and take.tool and replies) or take.inside:
                continue
            reply = _reply_before(take, replies)
            ready_at = _hooked_at(take) if _is_hooked(take) else first_contact[take.exchange.upstream]
            if reply and ready_at and ready_at < min(reply.ended_at, take.exchange.started_at):
                self._due_after[reply].append(take)

    async def problem_before(self, reply: RecordedCall) -> str | None:
        """Why this reply must not be played, if it must not."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for take in self._due_after.get(reply, ()):
            while not self._is_guarded(take):
                if time.monotonic() > deadline:
                    guard = "@playhead.tool" if _is_hooked(take) else "recorded MCP server"
                    return (
                        f"{take.tool} has side effects and has lost its {guard}, so the replay ended before step "
                        f"{take.n} could really run. Put that back, or add --allow-tool {take.tool}"
                    )
                await asyncio.sleep(_LOOK_SECONDS)
        return None

    def _is_guarded(self, take: RecordedCall) -> bool:
        if take.used:
            return True
        return take.tool in self.hooks if _is_hooked(take) else take.exchange.upstream in self.servers


def _is_hooked(take: RecordedCall) -> bool:
    return take.exchange.request.method == HOOK


def _end(take: RecordedCall) -> datetime:
    return take.ended_at


def _reply_before(call: RecordedCall, replies: list[RecordedCall]) -> RecordedCall | None:
    """The one that asked for the call, or else the last before it."""
    place = bisect.bisect_right(replies, call.exchange.started_at, key=_end)
    asker = call.step.parent if call.step else None
    if asker:
        nearby = reversed(replies[max(0, place - 100) : place + 100])
        return next((reply for reply in nearby if reply.exchange.id == asker), None)
    return replies[place - 1] if place else None


def _hooked_at(take: RecordedCall) -> datetime | None:
    """None for a hook that does not announce itself, as one in another language."""
    age = header(take.exchange.request.headers, own_headers.HOOK_AGE) or ""
    if not (age.isdecimal() and len(age) < 13):
        return None
    return take.exchange.started_at - timedelta(milliseconds=int(age))

"""Keeps a replay from really running a tool that has side effects.

The tape can answer for a tool only if a hook or a recorded MCP server stands in front of it. `UnrecordedTools` finds
the other tools before the command starts. `LostHooks` notices during the replay that a tool has lost its hook.
"""

import asyncio
import bisect
import enum
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from operator import attrgetter
from typing import NamedTuple
from urllib.parse import urlsplit

from playhead.analysis.formatting import format_list, shorten
from playhead.analysis.linking.tool_traffic import count_shared_words, match_name, normalize_name
from playhead.config.validate import suggest_name
from playhead.proxy.addressing import OWN_PATH_SEGMENT
from playhead.replay.advice import TEST_RUNNERS, ReplayCaller, format_hook_name, spell_option
from playhead.replay.matching.calls import RecordedCall, RecordedCalls
from playhead.schemas import headers as own_headers
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import get_header
from playhead.schemas.settings import Rules
from playhead.schemas.steps import Step, ToolUse
from playhead.wire import mcp

# The shell and edit tools of Claude Code, Codex, Gemini CLI, OpenCode, Cline, Cursor and OpenHands, and the providers'.
_CODING_TOOLS = frozenset(
    {"bash", "powershell", "shell", "shell_command", "local_shell", "exec_command", "write_stdin", "unified_exec"}
    | {"run_shell_command", "execute_bash", "execute_command", "run_terminal_cmd", "terminal", "execute_ipython_cell"}
    | {"edit", "multiedit", "write", "notebookedit", "apply_patch", "patch", "replace", "write_file", "edit_file"}
    | {"write_to_file", "replace_in_file", "apply_diff", "search_replace", "delete_file", "file_editor"}
    | {"str_replace_editor", "str_replace_based_edit_tool", "str_replace", "create_file", "move_file"}
    | {"run_command", "run_shell", "run_in_terminal", "insert_edit_into_file", "replace_string_in_file", "exec"}
)

# A test runner is its own agent, and cannot move into a sandbox once it has started.
_SANDBOX_OPTIONS: dict[ReplayCaller, str] = {"command": "--sandbox", "suite": "sandbox = true to the case"}

_UNBOUND_WARNING = "no variable leads to %s, so the tape cannot answer for that service"
_REDIRECT_WARNING = "the tape redirects to %s, and a client that follows the redirect leaves the tape"

# The tape answers at once, so a process that starts beside the agent gets this long to announce its hooks.
HOOK_TIMEOUT_SECONDS = 5.0
HOOK_POLL_SECONDS = 0.02
_MAX_PARENT_DISTANCE = 100
_MAX_HOOK_AGE_DIGITS = 12

_by_end = attrgetter("ended_at")


def has_side_effects(tool: str, rules: Rules) -> bool:
    """Return the tool's `side_effects` setting. If it has none, the shell and edit tools of coding agents count."""
    setting = rules.tool(tool).side_effects
    return _is_coding_tool(tool) if setting is None else setting


def call_has_side_effects(call: RecordedCall, rules: Rules) -> bool:
    """Return whether a call's tool has side effects under any of its names."""
    return any(has_side_effects(name, rules) for name in call.names)


def _is_coding_tool(tool: str) -> bool:
    return tool.lower().rpartition("__")[2] in _CODING_TOOLS  # an MCP tool is named as in mcp__files__write_file


def _fits_in_sandbox(tool: str, rules: Rules) -> bool:
    return tool.lower() in _CODING_TOOLS and rules.tool(tool).side_effects is None


class _Exposure(enum.Enum):
    """Why a tool may really run in a replay. The value is the warning for it."""

    NOT_ON_TAPE = "the tape cannot answer for these tools, so they really run again: %s"
    INSIDE_TOOL = (
        "these tools really run again, unless they were called from inside a tool that the tape answers for: %s"
    )
    HTTP_ONLY = "these tools' own code runs again, and their recorded HTTP calls are answered from the tape: %s"
    OTHER_NAME = "these tools were recorded under a shorter name, and really run again if that is only a helper's: %s"


class _ExposedTool(NamedTuple):
    """A tool that may really run in a replay."""

    name: str
    exposure: _Exposure
    name_on_tape: str | None = None


class _GuardedTool(NamedTuple):
    """A tool that a hook or a recorded MCP server stands in front of."""

    name: str
    upstream: str

    def is_named(self, model_name: str) -> bool:
        """Return whether a model's name for a tool certainly means this one.

        `mcp__trip__hotel` and `trip_hotel` are the `hotel` of the server `trip`. But `book_hotel` may be a function
        that only calls `hotel`. So a prefix is trusted if it ends in a separator, or names the server or MCP.
        """
        model_words = normalize_name(model_name)
        own_words = normalize_name(self.name)
        if model_words == own_words:
            return True
        if not match_name(model_words, own_words):
            return False
        separators = "/" if self.upstream == OWN_PATH_SEGMENT else "/.:-"
        if re.search(rf"(?:__|[{separators}]){re.escape(self.name)}$", model_name):
            return True
        prefix = model_words.removesuffix(own_words)
        return bool(count_shared_words(prefix, normalize_name(f"mcp {self.upstream}")))


class UnrecordedTools:
    """Finds the tools that a replay would really run again. When unsure, it assumes that a tool would run.

    `unbound_upstreams` are the services that no variable points at the proxy, so that the tape cannot answer for them.
    Each `check_` method raises PlayheadError if the replay must not start.
    """

    def __init__(
        self, tape: RecordedCalls, unbound_upstreams: Collection[str], caller: ReplayCaller = "command"
    ) -> None:
        self.hook = format_hook_name(call.exchange for call in tape.all)
        """What the hook is called in the agent's language."""
        self._tape = tape
        self._caller = caller
        self._unbound_upstreams = unbound_upstreams
        self._guarded_tools = set(self._find_guarded_tools())
        exposed = [self._find_exposure(step, step.tool) for step in tape.steps if step.tool]
        self._exposed_tools = list(dict.fromkeys(filter(None, exposed)))

    def warnings(self) -> list[str]:
        """Return the warnings that hold for any replay of the tape."""
        names_by_warning: dict[str, list[str]] = {exposure.value: [] for exposure in _Exposure}
        for tool in self._exposed_tools:
            names_by_warning[tool.exposure.value].append(tool.name)
        via = spell_option(self._caller, "via", ["VAR=NAME"])
        names_by_warning[f"{_UNBOUND_WARNING}. Add {via}."] = list(self._unbound_upstreams)
        names_by_warning[_REDIRECT_WARNING] = list(filter(None, map(redirect_host, self._tape.all)))
        return [warning % _join_names(names) for warning, names in names_by_warning.items() if names]

    def live_warnings(self, rules: Rules) -> list[str]:
        """Return the further warnings for a replay that may go live."""
        known_tools = dict.fromkeys([*rules.tools, *self._tape.offered_tools()])
        risky_tools = [name for name in known_tools if has_side_effects(name, rules)]
        if not risky_tools:
            return []
        return [f"once live, a call of {format_list(risky_tools)} really runs unless the tape or a mock answers"]

    def find_forbidden(self, rules: Rules, allowed: Collection[str]) -> list[str]:
        """List the tools with side effects that would really run again, and that the user has not allowed."""
        return list(dict.fromkeys(tool.name for tool in self._exposed_tools if _is_forbidden(tool, rules, allowed)))

    def find_shell_and_edit_tools(self, rules: Rules) -> list[str]:
        """List the tools that would really run again, and that a sandbox makes safe.

        That leaves out an MCP tool, whose server may run outside it, and a tool that has a `side_effects` setting.
        """
        names = dict.fromkeys(tool.name for tool in self._exposed_tools if tool.exposure is not _Exposure.HTTP_ONLY)
        return [name for name in names if _fits_in_sandbox(name, rules)]

    def find_offered_shell_and_edit_tools(self, rules: Rules) -> list[str]:
        """List such tools among those that the model is offered, since a live model may call any of them."""
        unguarded = [name for name in self._tape.offered_tools() if not self._is_guarded(name)]
        return [name for name in unguarded if _fits_in_sandbox(name, rules)]

    def offer_sandbox(self, rules: Rules) -> list[str]:
        """Return a warning if shell or edit tools are about to run in the user's real folder."""
        names = self.find_shell_and_edit_tools(rules)
        option = _SANDBOX_OPTIONS.get(self._caller)
        if not names or not option:
            return []
        return [f"{format_list(names)} can change your real files. To keep them unchanged, add {option}"]

    def check_side_effects(self, rules: Rules, allowed: Collection[str]) -> None:
        """Refuse to run a tool with side effects again, unless the user has allowed it."""
        names = self.find_forbidden(rules, allowed)
        if not names:
            return
        problem = f"the replay was not started: {format_list(names)} would really run again, with side effects."
        allow = _allow(self._caller, names)
        if offer := self._advise_sandbox(names, rules):
            raise PlayheadError(f"{problem} {offer}. To accept the side effects, add {allow}.")
        raise PlayheadError(f"{problem} Record the run again with {self.hook} or `playhead mcp` on it, or add {allow}.")

    def _advise_sandbox(self, forbidden: Sequence[str], rules: Rules) -> str | None:
        """Say how to run these tools in a sandbox. Returns None if that would help with none of them."""
        option = _SANDBOX_OPTIONS.get(self._caller)
        contained = [name for name in self.find_shell_and_edit_tools(rules) if name in forbidden]
        if not option or not contained:
            return None
        return f"To run {format_list(contained)} without changing your folder, add {option}"

    def check_none_runs(self, allowed: Collection[str], is_answer_tool: Callable[[str], bool]) -> None:
        """Refuse a sealed replay that would run any tool again, unless the user has allowed it."""
        certain = (_Exposure.NOT_ON_TAPE, _Exposure.OTHER_NAME)
        exposed = dict.fromkeys(tool.name for tool in self._exposed_tools if tool.exposure in certain)
        names = [name for name in exposed if name not in allowed and not is_answer_tool(name)]
        if not names:
            return
        message = f"nothing was replayed, because {describe_unguarded(names, self.hook)}."
        if offer := self._advise_sandbox(names, Rules()):
            message += f" {offer}."
        raise PlayheadError(message)

    def passes_through_proxy(self, model_name: str, hooks: Collection[str]) -> bool:
        """Return whether the tape, or one of the hooks that have announced themselves, shows that a tool does so."""
        if model_name in self._visible_tools() or self._is_guarded(model_name):
            return True
        return any(_GuardedTool(hook, OWN_PATH_SEGMENT).is_named(model_name) for hook in list(hooks))

    def check_cut_off_tools(self, rules: Rules, allowed: Collection[str]) -> None:
        """Refuse a fork that would repeat an unfinished call with side effects, which may have had its effect."""
        for call in self._tape.all:
            if call.is_unfinished and call_has_side_effects(call, rules) and call.names.isdisjoint(allowed):
                name = min(name for name in call.names if has_side_effects(name, rules))
                mock = f"--mock {name}=TEXT" if self._caller == "command" else "a mock"
                raise PlayheadError(
                    f"the replay was not started: {name} was cut off in step {call.n}, and may have had its "
                    f"effect. Add {_allow(self._caller, [name])} to run it again, or {mock} to skip it."
                )

    def check_live_tools(self, names: Collection[str]) -> None:
        """Refuse a `--live-tool` that the tape would not have answered for anyway."""
        visible_tools = self._visible_tools()
        for name in names:
            if name not in visible_tools:
                suggestion = suggest_name(name, visible_tools, "such tools")
                raise PlayheadError(f"--live-tool {name}: the tape answers for no tool of that name. {suggestion}")

    def check_mocks(self, mocked: Collection[str], rules: Rules, allowed: Collection[str]) -> list[str]:
        """Refuse a mock that cannot work, and return a warning about mocks that might not work.

        If a tool was never called, the tape cannot show whether it has a hook.
        """
        visible_tools = self._visible_tools()
        invisible = [name for name in dict.fromkeys(mocked) if name not in visible_tools]
        for tool in self._exposed_tools:
            if tool.name in invisible and tool.exposure is _Exposure.NOT_ON_TAPE:
                advice = f"Put the hook {self.hook} on it and record again"
                if self._caller not in TEST_RUNNERS:  # a test is always its own agent
                    advice += ", or leave out the command and add --model"
                raise PlayheadError(
                    f"{shorten(tool.name, 100)} cannot be mocked: it runs inside the agent's process, where Playhead "
                    f"does not see it. {advice}."
                )

        uncertain = [name for name in invisible if not self._is_guarded(name)]
        for name in uncertain:
            if has_side_effects(name, rules) and name not in allowed:
                raise PlayheadError(
                    f"the replay was not started: {name} has side effects, and the tape does not show that a mock can "
                    f"keep it from running. If it has {self.hook}, add {_allow(self._caller, [name])}."
                )
        if not uncertain:
            return []
        return [f"the tape shows no hook or MCP server for {format_list(uncertain)}, and a mock works only with one"]

    def check_simulation(self) -> list[str]:
        """Refuse `--simulate tools` where it cannot work, and return a warning about the tools that it may not reach.

        If a tool was never called, the tape cannot show whether it has a hook.
        """
        visible_tools = self._visible_tools()
        unhooked = [tool.name for tool in self._exposed_tools if tool.exposure is _Exposure.NOT_ON_TAPE]
        if unhooked and not visible_tools:
            raise PlayheadError(
                f"{_join_names(unhooked)} cannot be simulated: the agent runs its tools inside its own process, where "
                f"Playhead does not see them. Put the hook {self.hook} on them and record again, "
                "or leave out the command and add --model."
            )
        unseen = [name for name in self._tape.offered_tools() if name not in visible_tools]
        uncertain = [name for name in unseen if name not in unhooked and not self._is_guarded(name)]
        if not uncertain:
            return []
        return [f"the tape shows no hook or MCP server for {_join_names(uncertain)}, and a tool with none really runs"]

    def _visible_tools(self) -> list[str]:
        """Return the names of the tools whose calls pass through the proxy."""
        names = {step.tool.name for step in self._tape.steps if step.tool and step.tool.exchanges}
        return sorted(names | {tool.name for tool in self._guarded_tools})

    def _is_guarded(self, model_name: str) -> bool:
        return any(tool.is_named(model_name) for tool in self._guarded_tools)

    def _find_guarded_tools(self) -> Iterator[_GuardedTool]:
        for call in self._tape.all:
            upstream = call.exchange.upstream
            response = call.exchange.response
            if upstream in self._unbound_upstreams:
                continue
            if call.tool is not None:
                yield _GuardedTool(call.tool, upstream)
            elif response and call.rpc and call.rpc.method == mcp.LIST:
                yield from (_GuardedTool(tool.name, upstream) for tool in mcp.parse_tool_list(response.body))

    def _find_exposure(self, step: Step, tool: ToolUse) -> _ExposedTool | None:
        """Return why a recorded tool call may really run again, or None if the tape answers for it."""
        calls = [self._tape.by_id[exchange_id] for exchange_id in tool.exchanges]
        # A framework rejects bad arguments before they reach the hook or the server.
        may_have_been_rejected = not calls and (step.error or tool.state != "returned")
        if may_have_been_rejected and self._is_guarded(tool.name):
            return None

        if not calls or any(self._leaves_tape(call) for call in calls):
            parent = self._tape.parent_of(step)
            exposure = _Exposure.INSIDE_TOOL if parent and parent.outer_call else _Exposure.NOT_ON_TAPE
            return _ExposedTool(tool.name, exposure)

        name_on_tape = calls[0].tool
        if name_on_tape is None:
            return _ExposedTool(tool.name, _Exposure.HTTP_ONLY)
        if _GuardedTool(name_on_tape, calls[0].exchange.upstream).is_named(tool.name):
            return None
        return _ExposedTool(tool.name, _Exposure.OTHER_NAME, name_on_tape)

    def _leaves_tape(self, call: RecordedCall) -> bool:
        return bool(redirect_host(call)) or call.exchange.upstream in self._unbound_upstreams


def describe_unguarded(names: Sequence[str], hook: str) -> str:
    """Say that these tools have nothing in front of them that could answer in their place, and what to do."""
    flags = _allow("command", names)  # only a command seals a replay
    return (
        f"Playhead cannot keep {_join_names(names)} from really running inside your agent. Leave out the command, or "
        f"put {hook} or `playhead mcp` on each tool and record again. If running is harmless, add {flags}"
    )


def _allow(caller: ReplayCaller, names: Iterable[str]) -> str:
    return spell_option(caller, "allow_tools", [shorten(name, 100) for name in names])


def _join_names(names: Iterable[str]) -> str:
    return ", ".join(shorten(name, 100) for name in dict.fromkeys(names))


def _is_forbidden(tool: _ExposedTool, rules: Rules, allowed: Collection[str]) -> bool:
    """Return whether an exposed tool has side effects that the user has not allowed."""
    if tool.name in allowed or rules.tool(tool.name).side_effects is False:
        return False
    if tool.exposure is not _Exposure.HTTP_ONLY and _is_coding_tool(tool.name):
        return True
    # A setting also applies when a framework prefixes the tool's name, unless the setting is for the helper function
    # that the tape answers for.
    marked = {name for name, settings in rules.tools.items() if settings.side_effects} - {*allowed, tool.name_on_tape}
    return any(normalize_name(tool.name).endswith(normalize_name(name)) for name in marked)


def redirect_host(call: RecordedCall) -> str | None:
    """Return the host and port that a recorded response redirects to, if it names one."""
    response = call.exchange.response
    if not response or response.status // 100 != 3:
        return None
    try:
        return urlsplit(get_header(response.headers, "location") or "").netloc
    except ValueError:
        return None


class LostHooks:
    """Holds back a model's response that leads to a tool with side effects, if the tool has lost its hook.

    The agent would run such a tool for real. A hook announces itself when it is put on its function, and `playhead mcp`
    shows itself by its handshake. If the tape shows that announcement or handshake before the response, the replay must
    see it before the response too. With `is_sealed`, this holds for every tool.
    """

    def __init__(
        self,
        calls: Sequence[RecordedCall],
        rules: Rules,
        allowed: Collection[str],
        is_sealed: bool = False,
        caller: ReplayCaller = "command",
    ) -> None:
        self.hooks: Collection[str] = ()
        """The names of the hooks that have announced themselves in this replay."""
        self.servers: set[str] = set()
        """The upstreams that the agent has called in this replay."""
        self._rules = rules
        self._caller = caller
        self._tool_calls_after: defaultdict[RecordedCall, list[RecordedCall]] = defaultdict(list)

        model_calls = sorted((call for call in calls if call.api and not call.outer_call), key=_by_end)
        first_contact = {call.exchange.upstream: call.started_at for call in reversed(calls)}
        for call in calls:
            is_risky = (is_sealed or call_has_side_effects(call, rules)) and call.names.isdisjoint(allowed)
            if not is_risky or not call.tool or call.outer_call:
                continue
            model_call = _find_preceding_model_call(call, model_calls)
            guarded_since = _hooked_at(call) if call.is_hooked else first_contact[call.exchange.upstream]
            if model_call and guarded_since and guarded_since < min(model_call.ended_at, call.started_at):
                self._tool_calls_after[model_call].append(call)

    async def problem_before(self, model_call: RecordedCall) -> str | None:
        """Wait for the hooks that this response needs. If a hook does not announce itself in time, return why the
        response must not be played.
        """
        deadline = time.monotonic() + HOOK_TIMEOUT_SECONDS
        for call in self._tool_calls_after.get(model_call, ()):
            while not self._is_guarded(call):
                if time.monotonic() > deadline:
                    is_marked = call_has_side_effects(call, self._rules)
                    return _describe_lost_hook(call, is_marked, self._caller, format_hook_name([model_call.exchange]))
                await asyncio.sleep(HOOK_POLL_SECONDS)
        return None

    def _is_guarded(self, call: RecordedCall) -> bool:
        if call.used:
            return True
        if call.is_hooked:
            return call.tool in self.hooks
        return call.exchange.upstream in self.servers


def _describe_lost_hook(call: RecordedCall, is_marked: bool, caller: ReplayCaller, hook: str) -> str:
    assert call.tool
    subject = f"{call.tool} has side effects and" if is_marked else call.tool
    guard = hook if call.is_hooked else "recorded MCP server"
    return (
        f"{subject} has lost its {guard}, so Playhead stopped the replay before step "
        f"{call.n} could really run. Put that back, or add {_allow(caller, [call.tool])}"
    )


def _find_preceding_model_call(call: RecordedCall, model_calls: Sequence[RecordedCall]) -> RecordedCall | None:
    """Return the model call that asked for a tool call. If no model asked, return the last model call that ended before
    the tool call.
    """
    index = bisect.bisect_right(model_calls, call.started_at, key=_by_end)
    if call.parent_id:
        nearby = model_calls[max(0, index - _MAX_PARENT_DISTANCE) : index + _MAX_PARENT_DISTANCE]
        return next((model_call for model_call in nearby if model_call.exchange.id == call.parent_id), None)
    return model_calls[index - 1] if index else None


def _hooked_at(call: RecordedCall) -> datetime | None:
    """Return when the hook was put on its function, or None if the hook does not report it, as with a hook in another
    language.
    """
    age_ms = get_header(call.exchange.request.headers, own_headers.HOOK_AGE) or ""
    if not age_ms.isdecimal() or len(age_ms) > _MAX_HOOK_AGE_DIGITS:
        return None
    return call.started_at - timedelta(milliseconds=int(age_ms))

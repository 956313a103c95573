"""What Playhead knows about the requests of each coding agent that it recognizes.

The patterns quote a client's own wording, and each applies only where the client writes it. That keeps them from hiding
a change in the user's task, in the project's instructions or in a command's output.
"""

import re
from collections.abc import Sequence

from msgspec import Struct

from playhead.schemas.exchange import Headers, get_header
from playhead.schemas.messages import Api, Message, TextPart
from playhead.wire.neutral import Prompt
from playhead.wire.providers.registry import get_provider


class VolatileValue(Struct, frozen=True):
    """Something in a client's requests that differs from one start to the next."""

    label: str
    """What a report calls it."""
    paths: tuple[str, ...]
    """Where it is in a request, as `--ignore-path` would say it."""
    pattern: str | None = None
    """A pattern whose first group finds it in the text at those paths. None stands for the whole value."""
    is_name: bool = False
    """Whether it names something, as a folder or an id does. A name recurs elsewhere, also in the model's calls."""


class BoilerplateBlock(Struct, frozen=True):
    """A kind of text that a client adds to the user's messages."""

    label: str
    """What a transcript calls it."""
    opening: str
    closing: str
    stands_alone: bool = False
    """Whether it counts only in a text with no other words, because users write the same tag in their own prompts."""


def _tagged(*tags: str, stands_alone: bool = False) -> tuple[BoilerplateBlock, ...]:
    return tuple(BoilerplateBlock(tag, f"<{tag}>", f"</{tag}>", stands_alone) for tag in tags)


class CodingAgent(Struct, frozen=True, kw_only=True):
    """A coding agent, as its requests show it."""

    name: str
    user_agent: re.Pattern[str]
    """Matches the start of its `User-Agent` header."""
    openings: tuple[str, ...]
    """How the texts of its own prompt begin. They identify it where the header is missing, as behind a gateway."""
    boilerplate: tuple[BoilerplateBlock, ...]
    flagging_tools: tuple[str, ...] = ()
    """Its shell tools that report every failure with the API's error flag."""
    result_paths: tuple[str, ...]
    """Where its requests hold the results of tools."""
    volatile_values: tuple[VolatileValue, ...]


_DATE = r"(\d{4}-\d\d-\d\d)"
_UUID = r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"

# Depending on the model and the version, Claude Code describes its surroundings in a message or in the system prompt.
_CLAUDE_SYSTEM = ("system[*].text",)
_CLAUDE_TEXTS = (*_CLAUDE_SYSTEM, "messages[*].content", "messages[*].content[*].text")
_CLAUDE_RESULTS = ("messages[*].content[*].content", "messages[*].content[*].content[*].text")
_CLAUDE_NOTICES = (*_CLAUDE_TEXTS, *_CLAUDE_RESULTS)
_IN_ENVIRONMENT = r"(?s)\A(?>.*?(?:You have been invoked in the following environment:|\n<env>))"
_IN_CONTEXT = r"(?s)\A<system-reminder>\nAs you answer the user's questions"

CLAUDE_CODE = CodingAgent(
    name="Claude Code",
    user_agent=re.compile("claude-cli/"),
    openings=("You are Claude Code", "You are an agent for Claude Code"),
    boilerplate=(
        *_tagged("system-reminder", "available-deferred-tools", "task-notification", "user-prompt-submit-hook"),
        *_tagged("ide_opened_file", "ide_selection", "bash-input", "bash-stdout", "bash-stderr"),
        *_tagged("command-name", "command-message", "command-args"),
        *_tagged("local-command-caveat", "local-command-stdout", "local-command-stderr"),
    ),
    flagging_tools=("Bash", "PowerShell"),
    result_paths=_CLAUDE_RESULTS,
    volatile_values=(
        VolatileValue("date", _CLAUDE_TEXTS, rf"{_IN_ENVIRONMENT}.*?\nToday's date(?: is|:) {_DATE}"),
        VolatileValue("date", _CLAUDE_TEXTS, rf"\A<system-reminder>\nToday's date is {_DATE}"),
        VolatileValue("date", _CLAUDE_TEXTS, rf"{_IN_CONTEXT}.*\n# currentDate\nToday's date is {_DATE}"),
        VolatileValue("folder", _CLAUDE_TEXTS, rf"{_IN_ENVIRONMENT}.*?[Ww]orking directory: ([^\n]+)", is_name=True),
        VolatileValue("git status", _CLAUDE_TEXTS, rf"{_IN_CONTEXT}(?>.*?\n# gitStatus\n)(.*?)\n(?:# |</system-rem)"),
        VolatileValue(
            "git status", _CLAUDE_SYSTEM, r"(?s)\ngitStatus: This(.*?\nRecent commits:(?:\n[0-9a-f]{7,} [^\n]*)*)"
        ),
        VolatileValue("OS version", _CLAUDE_TEXTS, rf"{_IN_ENVIRONMENT}.*?OS Version: ([^\n]+)"),
        VolatileValue("memory folder", _CLAUDE_SYSTEM, r"file-based memory (?:system )?at `([^`]+)/`", is_name=True),
        VolatileValue("agentId", _CLAUDE_RESULTS, r"\nagentId: (a[0-9a-f]+) \(", is_name=True),
        VolatileValue("duration_ms", _CLAUDE_RESULTS, r"\nduration_ms: (\d+)</usage>"),
        VolatileValue("duration_ms", _CLAUDE_NOTICES, r"<duration_ms>(\d+)</duration_ms></usage>"),
        VolatileValue("task ids", _CLAUDE_RESULTS, r"\ACommand running in background with ID: (\w+)", is_name=True),
        VolatileValue(
            "output files",
            _CLAUDE_RESULTS,
            r"(?:\noutput_file|Output is being written to): (/\S+/tasks/\w+\.output)",
            is_name=True,
        ),
        VolatileValue("output files", _CLAUDE_RESULTS, r"Full output saved to: (/\S+/tool-results/\S+)", is_name=True),
    ),
)

_CODEX_TEXTS = ("input[*].content[*].text",)
# A tool's result is a text. A script's result is a list, in which each command's result is JSON.
_CODEX_RESULTS = ("input[*].output", "input[*].output[*].text")
_CODEX_METADATA = "input[*].internal_chat_message_metadata_passthrough"
_IN_ENVIRONMENT_CONTEXT = r"(?s)\A<environment_context>.*?"
_IN_RESULT_HEADER = r"\A(?:Chunk ID: |Exit code: |Script |Wall time)(?:(?!Output:).*\n){0,5}?"

CODEX = CodingAgent(
    name="Codex",
    user_agent=re.compile(r"[Cc]odex[\w -]*/"),
    openings=("You are Codex", "You are a coding agent running in the Codex CLI", "<environment_context>\n  <cwd>"),
    boilerplate=(
        BoilerplateBlock("AGENTS.md", "# AGENTS.md instructions", "</INSTRUCTIONS>"),
        BoilerplateBlock("IDE context", "# Context from my IDE setup:", "## My request for Codex:"),
        BoilerplateBlock("skill", "<skill>\n<name>", "</skill>", stands_alone=True),
        *_tagged("environment_context", "turn_aborted", "subagent_notification", "user_shell_command"),
        *_tagged("recommended_plugins"),
        *_tagged("user_instructions", stands_alone=True),
    ),
    result_paths=_CODEX_RESULTS,
    volatile_values=(
        VolatileValue("date", _CODEX_TEXTS, rf"{_IN_ENVIRONMENT_CONTEXT}<current_date>{_DATE}"),
        VolatileValue("time zone", _CODEX_TEXTS, rf"{_IN_ENVIRONMENT_CONTEXT}<timezone>([^<]+)"),
        VolatileValue("folder", _CODEX_TEXTS, rf"{_IN_ENVIRONMENT_CONTEXT}<cwd>([^<]+)", is_name=True),
        VolatileValue("skill folders", _CODEX_TEXTS, r"\n- `r\d+` = `(/[^`]+)`", is_name=True),
        VolatileValue("message ids", ("input[*].id",), rf"\A(?:[a-z]+_)?{_UUID}\Z"),
        VolatileValue("turn_id", (f"{_CODEX_METADATA}.turn_id",)),
        VolatileValue("create_time", (f"{_CODEX_METADATA}.create_time",)),
        VolatileValue("prompt_cache_key", ("prompt_cache_key",)),
        VolatileValue("client_metadata", ("client_metadata",)),
        VolatileValue("chunk ids", _CODEX_RESULTS, r"\AChunk ID: (\w+)"),
        VolatileValue("chunk ids", _CODEX_RESULTS, r'\{"chunk_id":"(\w+)","wall_time_seconds"'),
        VolatileValue("wall times", _CODEX_RESULTS, r"\A(?:(?:Chunk ID:|Exit code:|Script) .*\n)?Wall time:? ([\d.]+)"),
        VolatileValue("wall times", _CODEX_RESULTS, r'","wall_time_seconds":([\d.e-]+)'),
        # The count follows from the output, and so from the length of the folder's name.
        VolatileValue("token counts", _CODEX_RESULTS, rf"{_IN_RESULT_HEADER}Original token count: (\d+)"),
        VolatileValue("token counts", _CODEX_RESULTS, r',"original_token_count":(\d+),"output":'),
        VolatileValue(
            "process ids", _CODEX_RESULTS, rf"{_IN_RESULT_HEADER}Process running with session ID (\d+)", is_name=True
        ),
        VolatileValue("process ids", _CODEX_RESULTS, r',"session_id":(\d+),"original_token_count"', is_name=True),
        VolatileValue("agent ids", _CODEX_RESULTS, rf'\A\{{"agent_id":"{_UUID}"', is_name=True),
        VolatileValue("agent ids", _CODEX_RESULTS, r'\A\{"agent_id":"[^"]+","nickname":"([^"]+)"'),
    ),
)

CODING_AGENTS = (CLAUDE_CODE, CODEX)
# Boilerplate is told by its text alone, whichever client sends it. The last two tags are Cline's and Gemini CLI's.
BOILERPLATE = (*CLAUDE_CODE.boilerplate, *CODEX.boilerplate, *_tagged("environment_details", "session_context"))
_MAX_OPENING_MESSAGES = 12


def recognize_coding_agent(headers: Headers) -> CodingAgent | None:
    """Return the coding agent that sent a request with these headers, if it is a known one."""
    user_agent = get_header(headers, "user-agent") or ""
    return next((agent for agent in CODING_AGENTS if agent.user_agent.match(user_agent)), None)


def find_prompt_owner(headers: Headers, messages: Sequence[Message]) -> CodingAgent | None:
    """Return the coding agent that wrote a request's system prompt and tools. None means that the user did."""
    if agent := recognize_coding_agent(headers):
        return agent
    for message in messages[:_MAX_OPENING_MESSAGES]:
        if message.role == "assistant":
            break
        texts = [part.text for part in message.parts if isinstance(part, TextPart)]
        for agent in CODING_AGENTS:
            if any(text.startswith(agent.openings) for text in texts):
                return agent
    return None


def list_flagging_tools(api: Api | None) -> list[str]:
    """List the tools whose result is a failure only if it has the error flag. Some APIs have no such flag."""
    if not api or not get_provider(api).flags_tool_errors:
        return []
    return [name for agent in CODING_AGENTS for name in agent.flagging_tools]


def is_side_call_of_coding_agent(headers: Headers, prompt: Prompt) -> bool:
    """Whether a coding agent sent a request for its own ends, such as to check its quota or to name the session.

    The agent's work on a task comes with tools, or at least with boilerplate.
    """
    if prompt.tools or prompt.hidden_tools or not recognize_coding_agent(headers):
        return False
    return not (prompt.task or "").lstrip().startswith(tuple(block.opening for block in BOILERPLATE))

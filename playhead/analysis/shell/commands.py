"""Tells a shell tool from other tools, and reads the command of its call."""

import itertools
import re
import shlex

from playhead.schemas import jsontext
from playhead.wire.values import as_dict, as_str

_MAX_NAME_CHARS = 128
_MAX_COMMANDS = 50  # of one call
_MAX_PARSED_CHARS = 4000  # a longer command is a script

# Some tools only follow a command that an earlier call started, as `write_stdin`, `BashOutput` and `TaskOutput` do.
_SHELL_TOOL = re.compile(
    r"""(?x)
      (?:^|_)(?:bash|sh|zsh|shell|powershell|terminal)(?:_|$)
    | (?:^|_)(?:exec|(?:run|exec|execute)_(?:command|cmd))$
    | ^(?:run|execute|write_stdin|task_output|wait)$
    """
)
_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[^A-Za-z0-9]+")
_COMMAND_ARGUMENTS = ("command", "cmd", "commands")
_JOB_ARGUMENTS = ("session_id", "task_id", "bash_id", "shell_id", "cell_id")
_SHELL_WRAPPER = re.compile(r"(?:\S*/)?(?:ba|z|da)?sh -l?c")

# Codex's `exec` tool takes JavaScript, such as `text(await tools.exec_command({cmd: "pytest"}))`.
_SCRIPT_TOOL = "exec"
SCRIPT_PATCH = "apply_patch"
_SCRIPT_COMMAND = re.compile(r"""\bcmd"?\s*+:\s*+("(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|`[^`]*+`)""")
_SCRIPT_JOB = re.compile(r'\bsession_id"?\s*+:\s*+(\d+)')

_SEPARATORS = ("&&", "||", "|", "|&", ";", "&")
_PREFIX_WORD = re.compile(r"\w+=.*|sudo|env|time|xargs|\(|\{", re.DOTALL)
# These exit with 1 to say "no" or "nothing found", and with a higher code when they fail.
_SEARCH = re.compile(r"(?:[efzp]?grep|rg|ag|ack|diff|cmp|test|\[\[?|which|command -v|git (?:grep|diff))(?: |$)")
_LOOKUP = re.compile(r"(?:cd|pwd|ls|echo|printf|cat|head|tail|wc|find|sed -n|git (?:status|log|show|branch))(?: |$)")
_CHECK = re.compile(r"\b(?:\w*tests?|jest|mocha|rspec|tox|make|build|tsc|mypy|pyright|ruff|\w*lint|clippy|check)\b")


def is_shell_tool(name: str) -> bool:
    """Whether a tool's name says that it runs commands, as `Bash`, `exec_command` and `mcp__box__run_shell` do."""
    words = _WORD_BOUNDARY.sub("_", name[:_MAX_NAME_CHARS]).lower()
    return bool(_SHELL_TOOL.search(words))


def find_commands(name: str, arguments: object) -> list[str]:
    """List the commands that a call of a shell tool runs. Most run one. For any other call, the list is empty."""
    if not is_shell_tool(name):
        return []
    if name == _SCRIPT_TOOL and isinstance(arguments, str):
        commands = _read_script_commands(arguments)
    else:
        commands = _read_commands(arguments)
    return [command.strip() for command in commands[:_MAX_COMMANDS] if command.strip()]


def _read_script_commands(script: str) -> list[str]:
    """List a script's commands. A patch alone counts as one, so that only another patch makes up for its failure."""
    commands = [_read_string(literal) for literal in _SCRIPT_COMMAND.findall(script)]
    if not commands and "tools.apply_patch(" in script:
        return [SCRIPT_PATCH]
    return commands


def _read_commands(arguments: object) -> list[str]:
    if isinstance(arguments, str):
        return [arguments]
    for key in _COMMAND_ARGUMENTS:
        value = as_dict(arguments).get(key)
        if isinstance(value, str):
            return [value]
        if isinstance(value, list):
            items = [item for item in value if isinstance(item, str)]
            return items if key == "commands" else [_join_words(items)]
    return []


def _read_string(literal: str) -> str:
    """Read a string of JavaScript. Only those in double quotes have their escapes decoded."""
    return as_str(jsontext.loads_or_none(literal)) or literal[1:-1]


def _join_words(words: list[str]) -> str:
    """Join a program and its arguments into a command. `bash -lc SCRIPT` gives the script."""
    if len(words) == 3 and _SHELL_WRAPPER.fullmatch(" ".join(words[:2])):
        return words[2]
    return shlex.join(words)


def find_followed_job(name: str, arguments: object) -> str:
    """Return the id of the running command that a call of a shell tool asks about, or "" for any other call."""
    if not is_shell_tool(name):
        return ""
    if isinstance(arguments, str) and (job := _SCRIPT_JOB.search(arguments)):
        return job[1]
    for key in _JOB_ARGUMENTS:
        value = as_dict(arguments).get(key)
        if isinstance(value, str | int):
            return str(value)
    return ""


def find_searches(name: str, arguments: object) -> tuple[int, ...]:
    """Return the positions of the searches among a call's commands."""
    return tuple(position for position, command in enumerate(find_commands(name, arguments)) if _is_search(command))


def _is_search(command: str) -> bool:
    """Whether an exit code of 1 from this command only means that it found nothing, as with `grep`.

    A script exits with the code of its last program. In `make && grep ...`, though, the code may be that of `make`.
    """
    programs = _split_programs(command)
    if not programs or not _SEARCH.match(programs[-1][1]):
        return False
    for (_, program), (separator, _) in itertools.pairwise(programs):
        if separator == "&&" and not _only_reads(program):
            return False
    return True


def is_check(command: str) -> bool:
    """Whether a command runs tests, a build or a linter, as far as its words show."""
    return any(_CHECK.search(program) and not _only_reads(program) for program in _list_invocations(command))


def find_program(command: str) -> str:
    """Return the name of the program that does a command's work, such as `pytest` for `cd app && pytest -q | tail`."""
    invocations = _list_invocations(command)
    working = [invocation for invocation in invocations if not _only_reads(invocation)]
    if working:
        return working[0].partition(" ")[0]
    return invocations[-1].partition(" ")[0] if invocations else ""


def _only_reads(program: str) -> bool:
    return bool(_SEARCH.match(program) or _LOOKUP.match(program))


def _list_invocations(command: str) -> list[str]:
    """List each program of a command with its first two arguments, which is enough for `python -m pytest`."""
    return [" ".join(program.split()[:3]) for _, program in _split_programs(command)]


def _split_programs(command: str) -> list[tuple[str, str]]:
    """List each program of a command with its arguments, after the separator that precedes it.

    The list is empty for a command that cannot be parsed.
    """
    if len(command) > _MAX_PARSED_CHARS:
        return []
    lexer = shlex.shlex(command.replace("\\\n", " ").replace("\n", " ; "), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    try:
        tokens = list(lexer)
    except ValueError:
        return []

    programs = []
    separator = ""
    words: list[str] = []
    for token in (*tokens, ";"):
        if token in _SEPARATORS:
            if words:
                programs.append((separator, " ".join(words)))
                separator = token
            words = []
        elif words:
            words.append(token)
        elif not _PREFIX_WORD.fullmatch(token):
            words.append(token.rpartition("/")[2])
    return programs

"""The `{column}` in a command's words. A task's text only ever becomes part of an argument."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import PureWindowsPath

# ${HOME} and the {3} of a regular expression are none, and {{input}} stands for the text {input}.
_NAME = r"[^\W\d][\w .-]*"
_PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|(?<!\$)\{{({_NAME})\}}")
_TAKES_CODE = (  # a program, and the flag that its code follows
    (r"(?:ba|da|z|k|c|tc|a|fi)?sh", r"-[a-z]*c[a-z]*|--command"),
    (r"(?:python|pypy|py)[\d.]*", r"-[a-zA-Z]*c"),
    (r"node|bun|deno|perl|ruby|php|lua|rscript|osascript", r"-[a-z]*[eEpr]|--eval|--print|eval"),
)
_TAKES_A_VALUE = r"[-+][a-z]*[oO]|-[XW]"
_STARTS_A_SHELL = r"su|runuser|flock|script|npx"  # for the word after its -c, wherever that stands
_JOINS_ITS_WORDS = r"ssh|cmd|powershell|watch|.*\.bat|.*\.cmd"  # and hands them to a shell
_STARTS_ANOTHER = r"env|sudo|timeout|nice|nohup|setsid|sshpass|exec|run|docker|podman|uv|poetry"


def columns_in(command: Sequence[str]) -> Iterator[str]:
    return (found[2] for word in command for found in _PLACEHOLDER.finditer(word) if found[2])


def filled(command: Sequence[str], value_of: Callable[[str], str]) -> list[str]:
    return [_PLACEHOLDER.sub(lambda found: found[1] or value_of(found[2]), word) for word in command]


def code_among(command: Sequence[str]) -> str | None:
    """The first word with a placeholder that would be read as code, or as the program."""
    names = [PureWindowsPath(word).name.lower().removesuffix(".exe") for word in command]
    code = list(command[:1])
    for place, name in enumerate(names):
        later = command[place + 1 :]
        is_a_program = not place or (
            re.fullmatch(_STARTS_ANOTHER, names[0]) and not command[place - 1].startswith("--")
        )
        is_pwsh_code = name == "pwsh" and any(word.lower() in ("-c", "-command") for word in later)
        if is_pwsh_code or (is_a_program and re.fullmatch(_JOINS_ITS_WORDS, name)):
            code += later
        if is_a_program and re.fullmatch(_STARTS_A_SHELL, name):
            code += (word for flag, word in itertools.pairwise(later) if re.fullmatch(r"-[a-z]*c|--command", flag))
            code += (word for word in later if word.startswith("--command="))
        for program, flag in _TAKES_CODE:
            code += _code_after(flag, later) if re.fullmatch(program, name) else []
    return next((word for word in code if any(columns_in([word]))), None)


def _code_after(flag: str, words: Sequence[str]) -> list[str]:
    """The first word that is no option is code if the flag came before it. Otherwise it is a script, with its own."""
    is_code = False
    for before, word in itertools.pairwise(["", *words]):
        if "=" in word and re.fullmatch(flag, word.partition("=")[0]):
            return [word]
        if re.fullmatch(flag, word):
            is_code = True
        elif not (word.startswith(("-", "+")) or re.fullmatch(_TAKES_A_VALUE, before)):
            return [word] if is_code else []
    return []

"""The `{column}` in a command's words. A task's text only ever becomes part of an argument."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import PureWindowsPath

# ${HOME} and the {3} of a regular expression are none, and {{input}} stands for the text {input}.
_NAME = r"[^\W\d][\w .-]*"
_PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|(?<!\$)\{{({_NAME})\}}")
_TAKES_CODE = (  # a program, and the flag that its code follows
    (r"(?:ba|da|z|k|c|tc|a|fi)?sh|su|runuser|flock|script", r"-[a-z]*c[a-z]*|--command"),
    (r"(?:python|pypy|py)[\d.]*", r"-[a-z]*c"),
    (r"node|bun|deno|perl|ruby|php|lua|rscript|osascript", r"-[a-z]*[epr]|--eval|--print|eval"),
)
_JOINS_ITS_WORDS = r"ssh|cmd|powershell|watch|.*\.bat|.*\.cmd"  # and hands them to a shell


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
        is_pwsh_code = name == "pwsh" and any(word.lower() in ("-c", "-command") for word in later)
        if is_pwsh_code or re.fullmatch(_JOINS_ITS_WORDS, name):
            code += later
        for program, flag in _TAKES_CODE:
            code += _code_after(flag, later) if re.fullmatch(program, name) else []
    return next((word for word in code if any(columns_in([word]))), None)


def _code_after(flag: str, words: Sequence[str]) -> list[str]:
    """A flag that follows a script's name is that script's own."""
    for place, word in enumerate(words):
        if re.fullmatch(flag, word):
            return [one for one in words[place + 1 :] if not one.startswith("-")][:1]
        if not word.startswith("-") and not (place and re.fullmatch(r"-[a-z]*o|-[XW]", words[place - 1])):
            break
    return []

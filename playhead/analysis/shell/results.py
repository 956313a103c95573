"""Reads from a shell tool's result how its command ended.

Each client frames a command's output in its own way. Only the frame counts: its header, its footer or its JSON fields.
The output between them may quote anything, including the frame of another client.
"""

import contextlib
import json
import re
from typing import NamedTuple

from playhead.analysis.digests import mask_timestamps, short_hash
from playhead.wire.values import Json, as_dict, as_str

_MAX_FRAME_CHARS = 2000
_MAX_OUTPUT_CHARS = 20_000  # of each end, for a digest
_MAX_LINE_CHARS = 400
_MAX_DOCUMENTS = 100
_CODE = r"(?P<code>-?\d{1,10})"

_HEADERS = (
    # Codex and the Agents SDK
    rf"(?:Command: .*\n)?(?:Chunk ID: .*\n)?Wall time: .*\n"
    rf"(?:Process exited with code {_CODE}|Process running with session ID (?P<job>\w+)).*\n(?:.+\n){{0,2}}?Output:",
    r"Script running with cell ID (?P<job>\w+)",
    rf"Exit code: {_CODE}\n(?:Wall time: .*\n(?:.+\n){{0,2}}?Output:|\nCommand output:)",  # Codex's `shell`, and Cursor
    rf"Command executed in terminal (?:.*\n)??.*Exit code: {_CODE}\nOutput:",  # Roo Code
    rf"<returncode>{_CODE}</returncode>",  # mini-swe-agent
    # Claude Code's report on a command in the background
    rf"(?:<\w+>[^<]*</\w+>\s+){{1,5}}?(?:<exit_code>{_CODE}</exit_code>|<status>running</status>(?P<job>))",
    r"Command (?:running in|.{0,100}(?:moved to the|backgrounded))[^\n]{0,40}?\bID: (?P<job>\w+)",
    r"Command (?:is still running|moved to background)(?P<job>)",  # Cline and Gemini CLI
)
_FOOTERS = (
    rf"\[Command (?:finished|failed|succeeded) with exit code {_CODE}\]",  # OpenHands and Deep Agents
    rf"Exit Code: {_CODE}(?:\n(?:Signal|Background PIDs): .*)*\nProcess Group PGID: .*",  # Gemini CLI and Qwen Code
)
# A tool of the user's own may begin or end like this, but so may a command's output.
_BARE_STATUS = (
    r"(?i:(?:error: )?(?:(?:process|command) (?:exited|failed|finished) with )?(?:exit |return )?(?:code|status):? )"
)
_HEADER_PATTERNS = [re.compile(header) for header in _HEADERS]
_FOOTER_PATTERNS = [re.compile(rf"(?m)^{footer}\s*\Z") for footer in _FOOTERS]
_BARE_HEADER = re.compile(rf"(?i)(?=.{{0,30}}(?:exit|return)){_BARE_STATUS}{_CODE}[.:]?(?:\n|\Z)")
_BARE_FOOTER = re.compile(rf"\n\nExit code: {_CODE}\s*\Z")  # LangChain

_SCRIPT_HEADER = re.compile(r"Script completed\nWall time.*\nOutput:\s*")  # a script of Codex prints its results
_OBJECT_START = re.compile(r"[\s,\[]*(?=\{)")
_WRAPPER_FIELDS = ("result", "output", "content")  # some APIs take only objects, so their clients wrap a text
_TIMEOUT_CODE = 124  # as `timeout` reports it
_CODE_FIELDS = ("exit_code", "exitCode", "returncode", "return_code")
_OUTPUT_FIELDS = ("output", "stdout", "stderr")

_ERROR_LINE = re.compile(
    r"(?:FAILED|FAIL|ERROR|--- FAIL|not ok|fatal|panic|error(?:\[\w+\])?)[: ]|[\w.]*(?:Error|Exception)\b.{0,30}:"
    r"|\S+:? error\b"
)
_COLOR = re.compile(r"\x1b\[[\d;]{0,20}[A-Za-z]")
_DURATION_OR_ADDRESS = re.compile(r"(?<![\d.])\d[\d.]{0,20} ?(?:ms|s|seconds?)\b|duration_ms:? [\d.]+|\b0x[0-9a-f]+")
_MISSING_FILE = "No such file or directory"


class ShellResult(NamedTuple):
    """How a command ended, or that it is still running."""

    exit_code: int | None
    """None if the command is still running, or if its exit code was left out."""
    output: str
    job: str = ""
    """The id by which a later call can ask about a running command, if it has one."""
    is_guess: bool = False
    """Whether the command's own output may have been taken for the frame."""

    @property
    def found_nothing(self) -> bool:
        """Whether the command, if it is a search, worked and had no match."""
        return self.exit_code == 1 and _MISSING_FILE not in self.output

    def describe(self) -> str:
        """Describe a failure in one line: the exit code, and the last line that looks like an error or else the last
        of all.
        """
        output = _COLOR.sub("", self.output[-_MAX_OUTPUT_CHARS:])
        lines = [line.strip()[:_MAX_LINE_CHARS] for line in reversed(output.splitlines()) if line.strip()]
        if not lines:
            return f"exit code {self.exit_code}"
        return f"exit code {self.exit_code}: {next(filter(_ERROR_LINE.match, lines), lines[0])}"

    def digest(self) -> str:
        """Return a hash that is equal for two runs of a command that differ only in their timing."""
        ends = self.output[:_MAX_OUTPUT_CHARS] + self.output[_MAX_OUTPUT_CHARS:][-_MAX_OUTPUT_CHARS:]
        return short_hash(str(self.exit_code), _DURATION_OR_ADDRESS.sub("…", mask_timestamps(ends)))


def parse_shell_results(text: str) -> list[ShellResult]:
    """Read how each command in a shell tool's result ended. The list is empty if the result does not say."""
    if script := _SCRIPT_HEADER.match(text[:_MAX_FRAME_CHARS]):
        # A script may print a command's output without its exit code. The command has then not been seen to end.
        output = text[script.end() :]
        return _parse_documents(_load_documents(output)) or [ShellResult(None, output)]
    if results := _parse_documents(_load_documents(text)):
        return results
    result = _parse_text(text)
    return [result] if result else []


def _parse_documents(documents: list[Json]) -> list[ShellResult]:
    return list(filter(None, map(_parse_fields, documents)))


def _parse_text(text: str) -> ShellResult | None:
    start = text[:_MAX_FRAME_CHARS]
    end_position = max(0, len(text) - _MAX_FRAME_CHARS)
    for pattern in _HEADER_PATTERNS:
        if match := pattern.match(start):
            return _to_result(match, text[match.end() :])
    for pattern in _FOOTER_PATTERNS:
        if match := pattern.search(text, end_position):
            return _to_result(match, _without_footer_notes(text[: match.start()]))
    if match := _BARE_HEADER.match(start):
        return _to_result(match, text[match.end() :])._replace(is_guess=True)
    if match := _BARE_FOOTER.search(text, end_position):
        return _to_result(match, text[: match.start()])._replace(is_guess=True)
    return None


def _to_result(match: re.Match[str], output: str) -> ShellResult:
    fields = match.groupdict()
    if fields.get("code") is None:
        return ShellResult(None, output.strip(), job=fields["job"])
    return ShellResult(int(fields["code"]), output.strip())


def _without_footer_notes(output: str) -> str:
    """Drop the lines that a client puts between the output and the exit code."""
    lines = output.rstrip().split("\n")
    while lines and lines[-1].startswith(
        ("[The command ", "[Current working ", "[Python interpreter", "Error: (none)")
    ):
        lines.pop()
    return "\n".join(lines)


def _load_documents(text: str) -> list[Json]:
    """Parse the JSON objects that a text starts with. A result of several blocks has them one after another."""
    documents: list[Json] = []
    position = 0
    with contextlib.suppress(ValueError, RecursionError):
        while len(documents) < _MAX_DOCUMENTS and (opening := _OBJECT_START.match(text, position)):
            document, position = json.JSONDecoder().raw_decode(text, opening.end())
            documents.append(document)
    return documents


def _parse_fields(fields: Json) -> ShellResult | None:
    """Read an object that has an output, and an exit code or the id of a running command."""
    if len(fields) == 1:
        [(name, value)] = fields.items()
        if name in _WRAPPER_FIELDS and isinstance(value, str):
            return _parse_text(value)
    fields = as_dict(fields.get("value")) or fields  # as `Promise.allSettled` wraps it
    if fields.keys().isdisjoint(_OUTPUT_FIELDS):
        return None
    output = "\n".join(as_str(fields.get(name)) for name in _OUTPUT_FIELDS).strip()
    status = fields | as_dict(fields.get("metadata")) | as_dict(fields.get("outcome"))
    for name in _CODE_FIELDS:
        if type(status.get(name)) is int:
            return ShellResult(status[name], output)
    if status.get("type") == "timeout":
        return ShellResult(_TIMEOUT_CODE, f"{output}\nThe command timed out.")
    if "session_id" in status:
        return ShellResult(None, output, job=str(status["session_id"]))
    return None

"""Reads the text files that users give Playhead, and writes files so that a crash never leaves a partly written file.

Text may be UTF-8, UTF-16 or UTF-32, with or without a byte order mark. The standard library's `json.detect_encoding`
tells these apart by a file's first four bytes, and works for any text that starts with a mark or an ASCII character.
"""

import contextlib
import io
import json
import os
import re
import secrets
import threading
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from playhead.schemas.errors import PlayheadError
from playhead.schemas.jsontext import is_shallow

MAX_TEXT_FILE_BYTES = 16 * 2**20

_READ_SIZE = 2**20
_MAX_LINES = 2_000_000
_MAX_TOML_DEPTH = 100
_RETRY_SECONDS = 1
_ENCODINGS_WITH_A_MARK = ("utf-8-sig", "utf-16", "utf-32")

_TOO_DEEP_TOML_KEY = re.compile(
    rf"""
    (?: ^ | [{{,] ) [ \t\[]{{0,100}}+               # where a key can start
    (?:
        (?: [\w-]++ | "[^"\n]*+" | '[^'\n]*+' )     # one part of a dotted key
        [ \t]*+ \. [ \t]*+
    ){{{_MAX_TOML_DEPTH}}}
    """,
    re.MULTILINE | re.VERBOSE,
)
_WORD_PROCESSOR_CHARACTERS = re.compile("[\xa0“”‘’]")


class UndecodableTextError(PlayheadError):
    """A file's bytes are not valid in the encoding that it was read with."""

    def __init__(self, place: str, encoding: str) -> None:
        self.cause = f"{place} is not {encoding.removesuffix('-sig').upper()}"
        """What is wrong and where, for a caller that has other advice to give."""
        super().__init__(f"{self.cause}. Save the file as UTF-8.")


def decode_text(data: bytes, name: str, encoding: str | None = None) -> str:
    """Decode a whole file. `name` identifies the file in error messages.

    `encoding` is the encoding that the user named, if any. A byte order mark overrides it, because the file may have
    been saved again since. Raises `UndecodableTextError`, or `LookupError` if there is no such encoding.
    """
    detected = json.detect_encoding(data)
    if encoding is None or detected in _ENCODINGS_WITH_A_MARK:
        encoding = detected
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UndecodableTextError(f"{name}, line {line_number}", encoding) from None


def guess_code_pages(data: bytes) -> list[str]:
    """Guess whether a non-Unicode file is in GBK or Windows-1252. Return the plausible encodings, likeliest first.

    The guess can be wrong when there is little text to go by, so the caller must show the user a decoded line.
    """
    import charset_normalizer

    # Lines of plain ASCII read the same in both, and would dilute the evidence.
    evidence = b"\n".join(line for line in data.splitlines() if not line.isascii())
    matches = charset_normalizer.from_bytes(evidence, cp_isolation=["gb18030", "cp1252"], threshold=0.1)
    return [match.encoding for match in matches]


def read_lines(path: Path, limit: int = MAX_TEXT_FILE_BYTES) -> Iterator[str]:
    """Yield the lines of a text file or a pipe, each ending in `\\n` whichever line ending it was saved with."""
    try:
        with path.open("rb") as raw:
            if os.fstat(raw.fileno()).st_size > limit:
                raise too_large_error(str(path), limit)
            yield from _decode_lines(raw, str(path), limit)
    except OSError as error:
        raise PlayheadError(f"cannot read {path}: {error.strerror or error}. Check the path.") from None


def _decode_lines(raw: io.BufferedReader, name: str, limit: int) -> Iterator[str]:
    encoding = json.detect_encoding(raw.peek(4))
    line_number = 0
    try:
        # The file is decoded in blocks. `surrogateescape` delays a decoding error until the loop reaches its line.
        with io.TextIOWrapper(raw, encoding, errors="surrogateescape") as file:
            for line in read_bounded_lines(file, name, limit):
                line_number += 1
                if not line.isascii():
                    line.encode()  # Fails on an escaped byte.
                yield line
    except UnicodeEncodeError:
        raise UndecodableTextError(f"{name}, line {line_number}", encoding) from None
    except UnicodeError:
        raise UndecodableTextError(name, encoding) from None


def read_bounded_lines(file: TextIO, name: str, limit: int) -> Iterator[str]:
    """Yield the lines of a stream that may never end.

    Raises `PlayheadError` after `limit` characters or two million lines, and at a NUL character.
    """
    size = 0
    line_count = 0
    parts: list[str] = []
    while part := file.readline(_READ_SIZE):
        size += len(part)
        if size > limit:
            raise too_large_error(name, limit)
        if "\0" in part:
            raise PlayheadError(
                f"{name} is not text: line {line_count + 1} has a NUL character. Check the path, or restore the file."
            )
        parts.append(part)
        if not part.endswith("\n"):
            continue
        line_count += 1
        if line_count > _MAX_LINES:
            raise PlayheadError(f"{name} is over the limit of {_MAX_LINES:,} lines. Check the path.")
        yield "".join(parts)
        parts.clear()
    if parts:
        yield "".join(parts)


def too_large_error(name: str, limit: int) -> PlayheadError:
    return PlayheadError(f"{name} is over the limit of {limit // 2**20:,} MB. Check the path, or use a smaller file.")


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file, and refuse one that is nested too deeply to process safely."""
    text = "".join(read_lines(path))
    too_deep = PlayheadError(f"{path} is nested more than {_MAX_TOML_DEPTH} levels deep. Flatten it.")
    # The time and memory that tomllib needs grow with the square of a dotted key's length, so check that first.
    if _TOO_DEEP_TOML_KEY.search(text):
        raise too_deep
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        advice = "Correct that line."
        if _WORD_PROCESSOR_CHARACTERS.search(text):
            advice += " The file has no-break spaces or curly quotes: retype them."
        raise PlayheadError(f"{path} is not valid TOML: {error}. {advice}") from None
    if not is_shallow(table, _MAX_TOML_DEPTH):
        raise too_deep
    return table


def check_writable(path: Path) -> None:
    """Raise `PlayheadError` if a file cannot be written there. Call it before the work that produces the file."""
    if str(path) == "-":
        raise PlayheadError("'-' does not stand for standard output here. Name a file, or /dev/stdout.")
    if path.is_dir():
        raise PlayheadError(f"cannot write {path}: it is a folder. Name a file.")
    if not path.parent.is_dir():
        raise PlayheadError(f"cannot write {path}: there is no folder {path.parent}. Create it first.")
    if not _is_device_or_pipe(path) and not os.access(path.resolve().parent, os.W_OK):
        raise PlayheadError(f"cannot write {path}: its folder is not writable. Choose another path.")


@contextlib.contextmanager
def atomic_write(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Open a new file that replaces `path` only if the block completes. `mode` sets its permissions."""
    try:
        if _is_device_or_pipe(path):  # A rename would destroy something like /dev/stdout.
            with path.open("wb") as stream:
                yield stream
            return
        target = path.resolve()
        draft = target.with_name(f".playhead-{secrets.token_hex(4)}.tmp")
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise PlayheadError(f"cannot write {path}: {error.strerror or error}. Nothing was replaced.") from None


def _is_device_or_pipe(path: Path) -> bool:
    return path.exists() and not path.is_file()


@contextlib.contextmanager
def temporary_private_file(path: Path, content: bytes) -> Iterator[None]:
    """Keep a file that only this user can read at `path` while the block runs.

    If the disk is full, the block starts without the file, and a thread tries again every second.
    """
    block_ended = threading.Event()

    def try_to_write() -> bool:
        try:
            with atomic_write(path, 0o600) as file:
                file.write(content)
        except PlayheadError:
            return False
        return True

    def keep_trying() -> None:
        while not block_ended.wait(_RETRY_SECONDS):
            if try_to_write():
                return

    retry_thread = threading.Thread(target=keep_trying, daemon=True)
    if not try_to_write():
        retry_thread.start()
    try:
        yield
    finally:
        block_ended.set()
        if retry_thread.is_alive():
            retry_thread.join()
        path.unlink(missing_ok=True)

"""Reading text as people save it, and writing files so that a crash leaves the old one or the new one."""

import codecs
import contextlib
import io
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

LARGEST_TEXT_FILE = 16 * 2**20

_READ_SIZE = 2**20
_MOST_LINES = 2_000_000
_DEEPEST_TOML = 100
# tomllib needs time and memory by the square of a dotted key's parts, so a long one is refused before it is parsed.
_DEEP_KEY = re.compile(
    rf"""(?:^|[{{,])[ \t\[]{{0,100}}+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{_DEEPEST_TOML}}}""",
    re.MULTILINE,
)
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_lines(path: Path, limit: int = LARGEST_TEXT_FILE) -> Iterator[str]:
    """The lines of a UTF-8 or UTF-16 file, with or without a byte order mark, whatever ends them."""
    try:
        with path.open("rb") as raw:
            if os.fstat(raw.fileno()).st_size > limit:
                raise too_large(str(path), limit)
            encoding = unicode_encoding(raw.peek(4)[:4])
            with io.TextIOWrapper(raw, encoding, errors="surrogateescape") as file:
                for number, line in enumerate(bounded_lines(file, str(path), limit), 1):
                    if not line.isascii():
                        _check_text(line, f"{path}, line {number}")
                    yield line
    except OSError as error:
        raise PlayheadError(f"cannot read {path}: {error.strerror or error}. Check the path.") from None
    except UnicodeError:
        raise PlayheadError(f"{path} is not valid UTF-16. Save it as UTF-8.") from None


def bounded_lines(file: TextIO, name: str, limit: int) -> Iterator[str]:
    """The lines of a stream that may never end. Raises PlayheadError once it has given `limit` characters."""
    size = lines = 0
    parts: list[str] = []
    while part := file.readline(_READ_SIZE):
        size += len(part)
        if size > limit:
            raise too_large(name, limit)
        if "\0" in part:
            raise PlayheadError(f"{name} is not text: line {lines + 1} has a NUL. Check the path, or restore the file.")
        parts.append(part)
        if not part.endswith("\n"):
            continue
        lines += 1
        if lines > _MOST_LINES:
            raise PlayheadError(f"{name} has more than {_MOST_LINES:,} lines, which is the limit. Check the path.")
        yield "".join(parts)
        parts.clear()
    if parts:
        yield "".join(parts)


def too_large(name: str, limit: int) -> PlayheadError:
    return PlayheadError(f"{name} is over the limit of {limit // 2**20:,} MB. Check the path, or use a smaller file.")


def read_toml(path: Path) -> dict[str, Any]:
    text = "".join(read_lines(path))
    too_deep = PlayheadError(f"{path} is nested more than {_DEEPEST_TOML} levels deep. Flatten it.")
    if _DEEP_KEY.search(text):
        raise too_deep
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        advice = "Correct that line."
        if re.search("[\xa0“”‘’]", text):
            advice += " The file has no-break spaces or curly quotes: retype them."
        raise PlayheadError(f"{path} is not valid TOML: {error}. {advice}") from None
    if not is_shallow(table, _DEEPEST_TOML):
        raise too_deep
    return table


def unicode_encoding(start: bytes) -> str:
    unmarked = "utf-16-le" if start[1:2] == b"\0" else "utf-16-be" if start[:1] == b"\0" else "utf-8-sig"
    return next((encoding for mark, encoding in _MARKS if start.startswith(mark)), unmarked)


def _check_text(line: str, place: str) -> None:
    try:
        line.encode()
    except UnicodeEncodeError:
        raise PlayheadError(f"{place} is not UTF-8. Save the file as UTF-8, or restore it.") from None


def check_writable(path: Path) -> None:
    """Refuses an output path before the work that would fill it is done."""
    if str(path) == "-":
        raise PlayheadError("'-' does not stand for standard output here. Name a file, or /dev/stdout.")
    if path.is_dir():
        raise PlayheadError(f"cannot write {path}: it is a folder. Name a file.")
    if not path.parent.is_dir():
        raise PlayheadError(f"cannot write {path}: there is no folder {path.parent}. Create it first.")
    if not _is_stream(path) and not os.access(path.resolve().parent, os.W_OK):
        raise PlayheadError(f"cannot write {path}: its folder is not writable. Choose another path.")


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file()


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    try:
        if _is_stream(path):  # such as /dev/stdout, which a rename would destroy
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


@contextlib.contextmanager
def posted(path: Path, content: bytes) -> Iterator[None]:
    """A file that only this user can read, for as long as the block lasts. On a full disk it comes later."""
    ended = threading.Event()

    def post() -> bool:
        with contextlib.suppress(PlayheadError):
            with replacing(path, 0o600) as file:
                file.write(content)
            return True
        return False

    def keep_trying() -> None:
        while not (ended.wait(1) or post()):
            pass

    retrying = None if post() else threading.Thread(target=keep_trying, daemon=True)
    if retrying:
        retrying.start()
    try:
        yield
    finally:
        ended.set()
        if retrying:
            retrying.join()
        path.unlink(missing_ok=True)

"""The text of a task file. Excel saves "CSV" in its system's code page, and does not say which."""

import codecs
import re
from pathlib import Path
from typing import NamedTuple

from playhead.analysis.wording import clipped
from playhead.schemas.errors import PlayheadError
from playhead.schemas.files import unicode_encoding

_LARGEST_FILE_MB = 64

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_WAYS_OUT = 'Save it as "CSV UTF-8", or name its encoding in the experiment, as in encoding = "cp932".'


class Decoded(NamedTuple):
    text: str  # its lines end in \n
    guess: str | None = None  # for the user to check


def read_text(path: Path, encoding: str | None) -> Decoded:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE_MB * 2**20 + 1)
    except OSError as error:
        raise PlayheadError(f"cannot read {path}: {error.strerror}. Paths start at the experiment's folder.") from None
    if len(data) > _LARGEST_FILE_MB * 2**20:
        raise PlayheadError(f"{path} is over the limit of {_LARGEST_FILE_MB} MB. Use fewer tasks, or paths as tasks.")
    if data.startswith(_WORKBOOKS):
        raise PlayheadError(f'{path} is a workbook. Save its sheet as "CSV UTF-8", and name that file.')
    text, guess = Decoded(_as_named(data, encoding, path)) if encoding else _as_found(data, path)
    return Decoded(re.sub(r"\r+\n|\r", "\n", text).removeprefix("\ufeff").removesuffix("\x1a"), guess)


def _as_named(data: bytes, encoding: str, path: Path) -> str:
    """A byte order mark beats the name, since the file may have been saved again."""
    is_marked = data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode(unicode_encoding(data) if is_marked else encoding)
    except LookupError:
        raise PlayheadError(f"'{encoding}' is no encoding. Use a name such as gbk, big5, cp932 or cp1251.") from None
    except UnicodeError:
        raise PlayheadError(f"{path} is not in {encoding}. Correct the experiment's encoding, or remove it.") from None


def _as_found(data: bytes, path: Path) -> Decoded:
    """By the shape of the bytes: chardet and charset-normalizer both misread GBK files with little Chinese in them."""
    try:
        return Decoded(data.decode(encoding := unicode_encoding(data)))
    except UnicodeDecodeError as error:
        place = f"{path}, line {error.object.count(b'%c' % 10, 0, error.start) + 1}"
    lenient = data.decode(encoding, "replace")
    damage = lenient.count("\ufffd")
    if encoding != "utf-8-sig" or data.startswith(codecs.BOM_UTF8) or len(_beyond_ascii(lenient)) > 3 * damage:
        raise PlayheadError(f"{place} is not in the encoding of the rest. Retype that line, and save it as UTF-8.")
    for name, text in (("GBK", _chinese(data)), ("Windows-1252", _western(data))):
        if text:
            sample = clipped(next(line for line in text.splitlines() if not line.isascii()), 80)
            return Decoded(text, f"{path} is not UTF-8, and is read as {name}: “{sample}”. If not, set `encoding`.")
    raise PlayheadError(f"{place} is not UTF-8, nor plainly GBK or Windows-1252. {_WAYS_OUT}")


def _beyond_ascii(text: str) -> str:
    return re.sub(r"[\x00-\x7f]+", "", text)


def _chinese(data: bytes) -> str | None:
    """Much else is valid GBK, but comes out as rare characters, or as single ones inside Latin words."""
    try:
        others = _beyond_ascii(text := data.decode("gb18030"))
    except UnicodeDecodeError:
        return None
    common = len(others.encode("gb2312", "ignore").decode("gb2312"))
    inside = len(re.findall(r"(?<=[a-z])[\u4e00-\u9fff](?=[a-z])", text))
    return text if common - inside >= 0.8 * len(others) else None


def _western(data: bytes) -> str | None:
    """Its letters with accents stand among plain ones, where other scripts make whole words of such bytes."""
    try:
        text = data.decode("cp1252")
    except UnicodeDecodeError:
        return None
    in_words = sum(map(len, re.findall(rb"[\x80-\xff]{3,}|(?:[\x81-\xfe][\x40-\xfe]){3,}(?<![A-Za-z])", data)))
    return text if in_words <= 0.2 * len(_beyond_ascii(text)) else None

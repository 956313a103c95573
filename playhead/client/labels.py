"""`playhead.labels`, which builds the headers that label an agent's calls."""

from collections.abc import Mapping
from urllib.parse import quote

_MAX_RUN_LENGTH = 200
_MAX_REASON_LENGTH = 1000


def labels(
    run: object | None = None,
    *,
    module: str | None = None,
    tags: Mapping[str, object] | None = None,
    reason: str | None = None,
    user: object | None = None,
    session: object | None = None,
) -> dict[str, str]:
    """Build the headers that label an SDK client's calls, as in `OpenAI(default_headers=playhead.labels(run=ticket))`.

    - `run` is the id of the run that the calls belong to. It has 1 to 200 printable characters, and cannot be `last` or
      only dots. Any other id raises `ValueError`.
    - `module` is the part of your agent that makes the calls.
    - `tags` are names and values by which you can filter runs and route calls.
    - `reason` says why the agent chose this model. Its first 1,000 characters are kept.
    - `user` is the id of the end user whom the agent is serving.
    - `session` is the id of the session, such as a chat, that the run is part of.

    If any label has text that a header cannot hold, all labels are percent-encoded, and `x-playhead-encoding: percent`
    says so.
    """
    texts = {
        "x-playhead-run": _format_run_id(run),
        "x-playhead-module": str(module or ""),
        "x-playhead-reason": str(reason or "")[:_MAX_REASON_LENGTH],
        "x-playhead-user": _format_id(user),
        "x-playhead-session": _format_id(session),
    }
    tag_pairs = [(str(key), str(value)) for key, value in (tags or {}).items()]

    needs_encoding = not all(map(_fits_in_header, texts.values())) or not all(map(_fits_in_tag_list, tag_pairs))
    if needs_encoding:
        texts = {header: _percent_encode(text) for header, text in texts.items()}
        tag_pairs = [(_percent_encode(key), _percent_encode(value)) for key, value in tag_pairs]

    texts["x-playhead-tags"] = ",".join(f"{key}={value}" for key, value in tag_pairs)
    if needs_encoding:
        texts["x-playhead-encoding"] = "percent"
    return {header: text for header, text in texts.items() if text}


def _format_id(value: object | None) -> str:
    if value is None:
        return ""
    return str(value)


def _format_run_id(run: object | None) -> str:
    if run is None:
        return ""
    run_id = str(run)
    is_valid = run_id.strip(".") and run_id.isprintable() and len(run_id) <= _MAX_RUN_LENGTH
    if not is_valid or run_id == "last":
        raise ValueError(f"a run's id is 1 to {_MAX_RUN_LENGTH} printable characters, other than 'last' or only dots")
    return run_id


def _fits_in_header(text: str) -> bool:
    """Whether the text can go in a header without encoding.

    HTTP clients reject most other text. A "%" would be misread if other labels of the same call are encoded.
    """
    return text.isascii() and text.isprintable() and text == text.strip() and "%" not in text


def _fits_in_tag_list(pair: tuple[str, str]) -> bool:
    key, value = pair
    has_separator = "=" in key or "," in key + value
    return _fits_in_header(key) and _fits_in_header(value) and not has_separator


def _percent_encode(text: str) -> str:
    return quote(text, safe="", errors="replace")

"""`playhead.labels`."""

from collections.abc import Mapping
from urllib.parse import quote

_LONGEST_RUN, _LONGEST_REASON = 200, 1000


def labels(
    run: object | None = None,
    *,
    module: str | None = None,
    tags: Mapping[str, object] | None = None,
    reason: str | None = None,
) -> dict[str, str]:
    """The headers that label an SDK client's calls, as in `OpenAI(default_headers=playhead.labels(run=ticket))`.

    `reason` says why the agent chose the model of a call.
    """
    name = None if run is None else str(run)
    if name is not None and (
        name == "last" or len(name) > _LONGEST_RUN or not (name.isprintable() and name.strip("."))
    ):
        raise ValueError(f"a run's id is 1 to {_LONGEST_RUN} printable characters, other than 'last' or only dots")
    pairs = [(str(key), str(value)) for key, value in (tags or {}).items()]
    named = {"x-playhead-run": name or "", "x-playhead-module": str(module or "")}
    named["x-playhead-reason"] = str(reason or "")[:_LONGEST_REASON]
    is_plain = all(map(_fits, named.values())) and all(
        _fits(key) and _fits(value) and "=" not in key and "," not in key + value for key, value in pairs
    )

    def spelled(text: str) -> str:
        return text if is_plain else quote(text, safe="", errors="replace")

    headers = {header: spelled(text) for header, text in named.items()} | {
        "x-playhead-tags": ",".join(f"{spelled(key)}={spelled(value)}" for key, value in pairs),
        "x-playhead-encoding": "" if is_plain else "percent",
    }
    return {header: text for header, text in headers.items() if text}


def _fits(text: str) -> bool:
    """HTTP clients refuse most else in a header. A '%' would be misread beside other labels that are encoded."""
    return text.isascii() and text.isprintable() and text == text.strip() and "%" not in text

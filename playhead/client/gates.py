"""`playhead.check`."""

import logging

from playhead.client.address import proxy_url

log = logging.getLogger("playhead")

_SECONDS = 2.0
_LONGEST_NAME, _LONGEST_EVIDENCE = 200, 50_000


def check(name: str, ok: object, evidence: object = "", *, run: str | None = None, step: str | None = None) -> bool:
    """Reports whether a check that the agent made on its own work passed, and returns `ok` as a bool.

    It does nothing unless PLAYHEAD_URL is set, as `playhead run` sets it, and a failure only logs. Through `serve`,
    name the run by its label, or the step by the x-playhead-step header of the reply that was checked.
    """
    passed = bool(ok)
    if url := proxy_url():
        try:
            _post(
                url, run, {"name": str(name)[:_LONGEST_NAME], "ok": passed, "evidence": _text(evidence), "step": step}
            )
        except Exception as error:
            log.warning("playhead: the check '%s' was not recorded: %s", name, error)
    return passed


def _text(evidence: object) -> str:
    if isinstance(evidence, BaseException):
        evidence = f"{type(evidence).__name__}: {evidence}"
    text, half = "" if evidence is None else str(evidence), _LONGEST_EVIDENCE // 2
    return text if len(text) <= _LONGEST_EVIDENCE else f"{text[:half]}\n…\n{text[-half:]}"


def _post(url: str, run: str | None, fields: dict[str, object]) -> None:
    import json

    from playhead.client.link import tell

    tell(url, _SECONDS, "checks", json.dumps(fields).encode(), {"x-playhead-run": str(run)} if run else {})

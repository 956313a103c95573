"""`playhead.check` and `playhead.handoff`: what an agent's own code has to say of its run."""

import logging

from playhead.client.address import proxy_url

log = logging.getLogger("playhead")

_SECONDS = 2.0
_LONGEST_NAME, _LONGEST_TEXT = 200, 50_000


def check(name: str, ok: object, evidence: object = "", *, run: str | None = None, step: str | None = None) -> bool:
    """Reports whether a check that the agent made on its own work passed, and returns `ok` as a bool.

    It does nothing unless PLAYHEAD_URL is set, as `playhead run` sets it, and a failure only logs. Through `serve`,
    name the run by its label, or the step by the x-playhead-step header of the reply that was checked.
    """
    passed = bool(ok)
    if url := proxy_url():
        try:
            fields = {"name": str(name)[:_LONGEST_NAME], "ok": passed, "evidence": _as_text(evidence), "step": step}
            _post(url, "checks", run, fields)
        except Exception as error:
            log.warning("playhead: the check '%s' was not recorded: %s", name, error)
    return passed


def handoff(reason: object, *, run: str | None = None, step: str | None = None) -> bool:
    """Marks the run as needing a person, and has the webhook told. It does not stop the run.

    Returns whether Playhead took it. It does nothing unless PLAYHEAD_URL is set, and a failure only logs. Through
    `serve`, name the run by its label, or a step of it by the x-playhead-step header of a reply.
    """
    if not (url := proxy_url()):
        return False
    try:
        _post(url, "handoffs", run, {"reason": _as_text(reason).strip() or "the agent gave no reason", "step": step})
    except Exception as error:
        log.warning("playhead: the handoff was not recorded, so nobody is told: %s", error)
        return False
    return True


def _as_text(said: object) -> str:
    if isinstance(said, BaseException):
        said = f"{type(said).__name__}: {said}"
    text, half = "" if said is None else str(said), _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}\n…\n{text[-half:]}"


def _post(url: str, route: str, run: str | None, fields: dict[str, object]) -> None:
    """Outside Playhead nothing gets here, and so nothing pays for these imports."""
    import json

    from playhead.client.reporter import tell

    tell(url, _SECONDS, route, json.dumps(fields).encode(), {"x-playhead-run": str(run)} if run else {})

"""`playhead.check` and `playhead.handoff`, with which an agent's own code reports on its run."""

import logging

from playhead.client.address import proxy_url

log = logging.getLogger("playhead")

_TIMEOUT_SECONDS = 2.0
_MAX_NAME_LENGTH = 200
_MAX_TEXT_LENGTH = 50_000  # The proxy removes credentials, and then shortens the text further.


def check(name: str, ok: object, evidence: object = "", *, run: str | None = None, step: str | None = None) -> bool:
    """Report the result of a gate, which is a check that the agent makes of its own work. Returns `ok` as a bool.

    It reports nothing unless `PLAYHEAD_URL` is set, which `playhead run` and `playhead replay` do. If the proxy is
    down, the call takes at most two seconds and logs a warning. Playhead keeps 10,000 characters of `evidence`, half
    from each end.

    When a gate passes, its earlier failures count as recovered. So give a separate `name` to each item that a gate
    judges.

    With `playhead serve`, say which run is meant in one of three ways: pass its label as `run`, end `PLAYHEAD_URL` in
    `/r/ID`, or pass as `step` the `x-playhead-step` header of the response that you checked. Otherwise the result
    counts only towards the gate's pass rate. Without `step`, the result is about the run's latest model call.
    """
    passed = bool(ok)
    if not proxy_url():
        return passed
    try:
        fields = {"name": str(name)[:_MAX_NAME_LENGTH], "ok": passed, "evidence": _to_text(evidence), "step": step}
        _post("checks", run, fields)
    except Exception as error:
        log.warning("playhead: the check '%s' was not recorded: %s", name, error)
    return passed


def handoff(reason: object, *, run: str | None = None, step: str | None = None) -> bool:
    """Mark the run as needing a person, and have Playhead call the webhook. This does not stop the run.

    Returns whether Playhead accepted the handoff. It does nothing unless `PLAYHEAD_URL` is set, and a failure only logs
    a warning. `run` and `step` say which run is meant, as they do for `playhead.check`.
    """
    if not proxy_url():
        return False
    try:
        _post("handoffs", run, {"reason": _to_text(reason).strip() or "the agent gave no reason", "step": step})
    except Exception as error:
        log.warning("playhead: the handoff was not recorded, so nobody is told: %s", error)
        return False
    return True


def _to_text(value: object) -> str:
    """Turn any value into text, and cut the middle out of a long text."""
    if value is None:
        return ""
    text = str(value)
    if isinstance(value, BaseException):
        text = f"{type(value).__name__}: {text}"
    if len(text) <= _MAX_TEXT_LENGTH:
        return text
    half = _MAX_TEXT_LENGTH // 2
    return f"{text[:half]}\n…\n{text[-half:]}"


def _post(route: str, run: str | None, fields: dict[str, object]) -> None:
    # These imports are late so that an agent outside Playhead does not pay for them.
    import json

    from playhead.client.reporter import post_once

    headers = {}
    if run:
        headers["x-playhead-run"] = str(run)
    post_once(proxy_url(), _TIMEOUT_SECONDS, route, json.dumps(fields).encode(), headers)

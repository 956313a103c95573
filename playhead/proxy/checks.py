"""The proxy's own route, which takes a gate's result from an agent in any language."""

from cachetools import LRUCache

from playhead.journal.entries import Noted, Sink
from playhead.journal.scrub import Scrubber
from playhead.proxy import asgi
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import LARGEST_POST, LONGEST_NAME, LONGEST_NOTE, Checked, read_posted
from playhead.schemas.exchange import LONGEST_ID, new_id, now
from playhead.wire.errors import error_body

OWN_ROUTES = "_playhead"

_CHECKS = "/checks"
_MOST_SECRETS = 200


class Checks:
    """Evidence may quote a call's error, key and all. Without one `scrubber` for all calls, it learns from each."""

    def __init__(self, sink: Sink, scrubber: Scrubber | None) -> None:
        self._sink = sink
        self._scrubber = scrubber
        self._secrets: LRUCache[str, None] = LRUCache(_MOST_SECRETS)

    def learn(self, scrubber: Scrubber) -> None:
        if not self._scrubber:
            for secret in scrubber.learned:
                self._secrets[secret] = None

    async def take(self, method: str, path: str, run: str | None, receive: asgi.Receive, send: asgi.Send) -> None:
        if (method, path.partition("?")[0].rstrip("/")) != ("POST", _CHECKS):
            return await _refuse(send, 404, "unknown_route", f"a gate's result goes to POST /{OWN_ROUTES}{_CHECKS}.")
        try:
            if (body := await asgi.read_body(receive, LARGEST_POST)) is None:
                return None
            check = self._scrubbed(read_posted(body, Checked))
        except asgi.TooLargeError:
            return await _refuse(send, 413, "request_too_large", "an event may have 1 MB. Shorten its evidence.")
        except PlayheadError as error:
            return await _refuse(send, 400, "bad_request", str(error))
        self._sink.append(Noted(check.as_event(run, now(), new_id())))
        await send({"type": "http.response.start", "status": 204, "headers": []})
        return await send({"type": "http.response.body", "body": b""})

    def _scrubbed(self, check: Checked) -> Checked:
        scrubber = self._scrubber or Scrubber(self._secrets)
        # Scrubbed before it is shortened, so that no key is cut in two.
        evidence = scrubber.text(check.evidence, is_error=True)
        if len(evidence) > LONGEST_NOTE:
            evidence = f"{evidence[: LONGEST_NOTE // 2]}\n…\n{evidence[-LONGEST_NOTE // 2 :]}"
        step = check.step and scrubber.text(check.step)[:LONGEST_ID]
        return Checked(scrubber.text(check.name)[:LONGEST_NAME], check.ok, evidence, step)


async def _refuse(send: asgi.Send, status: int, code: str, message: str) -> None:
    await asgi.respond(send, status, error_body(None, status, code, message))

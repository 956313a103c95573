"""The proxy's own route that takes a gate's result from an agent in any language."""

from playhead.journal.entries import Noted, Sink
from playhead.proxy import asgi
from playhead.proxy.scrubbers import Scrubbers
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import LARGEST_POST, LONGEST_NAME, LONGEST_NOTE, Checked, read_posted
from playhead.schemas.exchange import LONGEST_ID, new_id, now
from playhead.wire.errors import error_body


class Checks:
    def __init__(self, sink: Sink, scrubbers: Scrubbers) -> None:
        self._sink = sink
        self._scrubbers = scrubbers

    async def take(self, run: str | None, receive: asgi.Receive, send: asgi.Send) -> None:
        try:
            if (body := await asgi.read_body(receive, LARGEST_POST)) is None:
                return None
            check = self._scrubbed(read_posted(body, Checked))
        except asgi.TooLargeError:
            return await _refuse(send, 413, "request_too_large", "an event may have 1 MB. Shorten its evidence.")
        except PlayheadError as error:
            return await _refuse(send, 400, "bad_request", str(error))
        self._sink.append(Noted(check.as_event(run, now(), new_id())))
        return await asgi.acknowledge(send)

    def _scrubbed(self, check: Checked) -> Checked:
        scrubber = self._scrubbers.for_reported()
        # Scrubbed before it is shortened, so that no key is cut in two.
        evidence = scrubber.text(check.evidence, is_error=True)
        if len(evidence) > LONGEST_NOTE:
            evidence = f"{evidence[: LONGEST_NOTE // 2]}\n…\n{evidence[-LONGEST_NOTE // 2 :]}"
        step = check.step and scrubber.text(check.step)[:LONGEST_ID]
        return Checked(scrubber.text(check.name)[:LONGEST_NAME], check.ok, evidence, step)


async def _refuse(send: asgi.Send, status: int, code: str, message: str) -> None:
    await asgi.respond(send, status, error_body(None, status, code, message))

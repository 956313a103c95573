"""The proxy's own routes that take an event from an agent in any language: a gate's result, or a handoff."""

from playhead.journal.entries import EventEntry, Sink
from playhead.proxy import asgi
from playhead.proxy.scrubbers import Scrubbers
from playhead.proxy.steering import TransportStack
from playhead.schemas.attention import HandedOff
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import LARGEST_POST, LONGEST_NAME, LONGEST_NOTE, Checked, read_posted
from playhead.schemas.exchange import LONGEST_ID, new_id, now
from playhead.wire.errors import error_body

_NO_RUN = "a handoff needs its run. Send the header x-playhead-run, or as `step` the x-playhead-step of a reply."


class PostedEvents:
    def __init__(self, sink: Sink, scrubbers: Scrubbers, steering: TransportStack | None) -> None:
        self._sink = sink
        self._scrubbers = scrubbers
        self._steering = steering

    async def take(
        self, kind: type[Checked] | type[HandedOff], run: str | None, receive: asgi.Receive, send: asgi.Send
    ) -> None:
        try:
            if (body := await asgi.read_body(receive, LARGEST_POST)) is None:
                return None
            said = self._scrubbed(read_posted(body, kind))
        except asgi.TooLargeError:
            return await _refuse(send, 413, "request_too_large", "an event may have 1 MB. Shorten its text.")
        except PlayheadError as error:
            return await _refuse(send, 400, "bad_request", str(error))
        if isinstance(said, HandedOff) and not (run or said.step):
            return await _refuse(send, 400, "bad_request", _NO_RUN)
        self._sink.append(EventEntry(event := said.as_event(run, now(), new_id())))
        if isinstance(said, HandedOff) and run and self._steering:
            self._steering.call_a_person(run, "handoff", said.reason, event.time)
        return await asgi.acknowledge(send)

    def _scrubbed(self, said: object) -> Checked | HandedOff:
        assert isinstance(said, Checked | HandedOff)
        scrubber = self._scrubbers.for_reported()
        # Scrubbed before it is shortened, so that no key is cut in two.
        text = scrubber.text(said.evidence if isinstance(said, Checked) else said.reason, is_error=True)
        if len(text) > LONGEST_NOTE:
            text = f"{text[: LONGEST_NOTE // 2]}\n…\n{text[-LONGEST_NOTE // 2 :]}"
        step = said.step and scrubber.text(said.step)[:LONGEST_ID]
        if isinstance(said, HandedOff):
            return HandedOff(text, step)
        return Checked(scrubber.text(said.name)[:LONGEST_NAME], said.ok, text, step)


async def _refuse(send: asgi.Send, status: int, code: str, message: str) -> None:
    await asgi.respond(send, status, error_body(None, status, code, message))

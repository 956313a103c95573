"""What changes in a live request whichever model gets it: its rebuilt history, and the edits that were asked for."""

from msgspec.structs import replace

from playhead.proxy.source import DeclinedError
from playhead.replay.plan import ReplayOptions
from playhead.schemas.apis import Api
from playhead.schemas.exchange import Fault, Request, header
from playhead.wire.translation import edits, fitting
from playhead.wire.translation.ask import RequestChanges
from playhead.wire.translation.kept import HistoryCache, UnknownHistoryError
from playhead.wire.translation.parameters import in_camel_case, set_parameter
from playhead.wire.translation.system_prompt import with_system
from playhead.wire.values import Json


class Rewriter:
    """The engine rebuilds and edits a request before it is recorded, and so turns `edits_words` off."""

    def __init__(self, plan: ReplayOptions, kept: HistoryCache, edits_words: bool = True) -> None:
        self.changes = RequestChanges()
        self.has_edited = False
        self._plan = plan
        self._kept = kept
        self._edits_words = edits_words
        self._found: set[str] = set()

    def unfound(self) -> list[str]:
        return [old for old, _ in self._plan.replacements if old not in self._found]

    def insists_on(self, parameter: str) -> bool:
        """To leave out what is being tried would be to try nothing. A limit is only spelled another way."""
        return parameter in self._plan.parameters and parameter != "max_tokens"

    def with_history(self, api: Api, body: Json) -> Json:
        try:
            return self._kept.rebuilt(api, body, self.changes)
        except UnknownHistoryError as error:
            raise DeclinedError(400, Fault("no_candidate", f"the call was not sent live: {error}.")) from None

    def with_history_and_words(self, api: Api, body: Json) -> Json:
        return self.with_words(api, self.with_history(api, body)) if self._edits_words else body

    def with_words(self, api: Api, body: Json) -> Json:
        self.has_edited = True
        if self._plan.system is not None:
            body = with_system(api, body, self._plan.system)
        for old, new in self._plan.replacements:
            before, body = body, edits.replaced(body, old, new)
            if body != before:
                self._found.add(old)
        return body

    def with_parameters(self, api: Api, request: Request, body: Json) -> tuple[Request, Json]:
        body, parameters = in_camel_case(body) if api == "gemini" else dict(body), self._plan.parameters
        for name, value in parameters.items():
            set_parameter(api, body, name, value, self.changes)
        version = header(request.headers, "anthropic-version") or ""
        if api == "anthropic" and any(parameters.get(name) is not None for name in fitting.refused_by_version(version)):
            self.changes.adapted(
                f"Anthropic's API is called in version {fitting.ANTHROPIC_VERSION}, which has sampling"
            )
            headers = dict(request.headers) | {"anthropic-version": fitting.ANTHROPIC_VERSION}
            request = replace(request, headers=tuple(headers.items()))
        return request, body

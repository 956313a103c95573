# TEMP-OLD: this whole module. Use registry.get_translation.
from playhead.schemas.apis import Api
from playhead.schemas.exchange import Request
from playhead.wire.neutral import OutgoingResponse
from playhead.wire.providers.registry import PROVIDERS, get_translation
from playhead.wire.translation.base import Framing as Framing  # TEMP-ALIAS
from playhead.wire.translation.base import content_type as content_type  # TEMP-ALIAS
from playhead.wire.values import Json

WRITERS = {provider.name: provider.translation for provider in PROVIDERS.values() if provider.translation}


def framing_of(api: Api, request: Request, body: Json) -> Framing:
    return get_translation(api).detect_framing(request, body)


def write_reply(api: Api, answer: OutgoingResponse, framing: Framing) -> bytes:
    return get_translation(api).encode_response(answer, framing)

# TEMP-OLD: this whole module. Use Translation.fit_request, Translation.headers_for_parameters and `refusals`.
from playhead.schemas.apis import Api
from playhead.wire.neutral import RequestChanges
from playhead.wire.providers.registry import get_translation
from playhead.wire.translation.refusals import (
    find_allowed_limit,
    find_refused_field,
    lower_output_limit,
    remove_refused_field,
)
from playhead.wire.values import Json

ANTHROPIC_VERSION = "2023-06-01"
limit_named_in = find_allowed_limit  # TEMP-ALIAS
refused_in = find_refused_field  # TEMP-ALIAS
within_limit = lower_output_limit  # TEMP-ALIAS
without_refused = remove_refused_field  # TEMP-ALIAS


def fitted(api: Api, body: Json, model: str, version: str, changes: RequestChanges) -> Json:
    return get_translation(api).fit_request(body, model, (("anthropic-version", version),), changes)


def refused_by_version(version: str) -> tuple[str, ...]:
    return ("temperature", "top_p", "top_k") if version >= "2026-10-21" else ()

"""A step's request as a curl command. Everything recorded is quoted, and the URL is always the proxy's."""

import re
import shlex
from collections.abc import Mapping

from playhead.proxy.addressing import without_secrets
from playhead.replay.live.models import key_variables
from playhead.schemas.config import Config
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import HOOK, STDIO, Exchange
from playhead.wire.apis import api_of

_KEPT = ("content-type", "accept", "anthropic-version", "anthropic-beta", "openai-beta", "mcp-protocol-version")
_KEY_HEADERS = {"anthropic": "x-api-key: ", "gemini": "x-goog-api-key: "}
_LONGEST_INLINE = 100_000  # a command's argument may have 128 KB
_UNSAFE_TO_PASTE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffd]")


def curl_of(exchange: Exchange, body_url: str, base_urls: Mapping[str, str], config: Config, has_token: bool) -> str:
    """A body that is long, or is not plain text, is fetched from `body_url`."""
    request, base = exchange.request, base_urls.get(exchange.upstream)
    if request.method in (HOOK, STDIO):
        raise PlayheadError("this step was no HTTP request, so it has no curl command. Its request has its arguments.")
    if not base:
        raise PlayheadError(f"this server has no upstream '{exchange.upstream}'. Add it with --upstream NAME=URL.")
    url = _UNSAFE_TO_PASTE.sub("", base + without_secrets(request.path))
    words = [f"curl -sS --globoff -X {shlex.quote(_UNSAFE_TO_PASTE.sub('', request.method))} {shlex.quote(url)}"]
    kept = (f"{name}: {value}" for name, value in request.headers if name in _KEPT and value.isprintable())
    words += [f"-H {shlex.quote(line)}" for line in kept] + _key(exchange, config)
    words += ['-H "x-playhead-token: $PLAYHEAD_TOKEN"'] * has_token
    text = request.body[: _LONGEST_INLINE + 1].decode("utf-8", "replace")
    if len(request.body) > _LONGEST_INLINE or _UNSAFE_TO_PASTE.search(text):
        bearer = '-H "authorization: Bearer $PLAYHEAD_TOKEN" ' * has_token
        return f"curl -sSf {bearer}{shlex.quote(body_url)} | " + " \\\n  ".join([*words, "--data-binary @-"])
    return " \\\n  ".join(words + [f"--data-raw {shlex.quote(text)}"] * bool(text))


def _key(exchange: Exchange, config: Config) -> list[str]:
    """No key is ever recorded. An upstream with api_key_env gets its own from the proxy."""
    api, upstream = api_of(exchange.request), config.upstreams.get(exchange.upstream)
    if not api or (upstream and upstream.api_key_env):
        return []
    variable = next(iter(key_variables(exchange.upstream)), "API_KEY")
    return [f'-H "{_KEY_HEADERS.get(api, "authorization: Bearer ")}${variable}"']

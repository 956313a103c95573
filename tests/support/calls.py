"""Calls as the proxy hands them to a transport."""

from playhead.proxy.settings import Settings
from playhead.proxy.transports.base import PreparedCall, UpstreamRequest
from playhead.schemas.exchange import Exchange, now
from playhead.schemas.settings import Config
from playhead.wire.providers.registry import detect_api


def new_call(upstream, request, url=""):
    exchange = Exchange("id", now(), upstream, url, request)
    outgoing = UpstreamRequest(upstream, url, request)
    return PreparedCall(exchange, outgoing, detect_api(request), Settings.offline(Config()), sink=[])


async def send_through(transport, upstream, request, url=""):
    call = await transport.prepare(new_call(upstream, request, url))
    return await transport.send(call)

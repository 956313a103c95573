"""What a new layer can do through the `Transport` interface, and in which order the layers apply."""

import gc

from msgspec.structs import replace

from playhead.proxy.transports.attempts import AttemptRunner
from playhead.proxy.transports.base import BufferedResponse, FixedResponder, WrappingTransport
from support.builders import CHAT, config_of
from support.http import wait_for
from support.provider import model, question

ROUTE = """
models.small = { upstream = "a", name = "routed-model" }
[[routes]]
name = "all"
candidates = ["small"]
"""


class TaggingLayer(WrappingTransport):
    async def prepare(self, call):
        labels = replace(call.exchange.labels, tags={"layer": "was here"})
        return await self.inner.prepare(replace(call, exchange=replace(call.exchange, labels=labels)))


class AnsweringLayer(WrappingTransport):
    async def prepare(self, call):
        responder = FixedResponder(BufferedResponse(200, [], b'{"from": "the layer"}'))
        return await self.inner.prepare(replace(call, responder=responder))


def test_a_layer_changes_the_record_before_it_is_journaled(start_proxy, upstream):
    provider = upstream(model)
    proxy = start_proxy(config_of(ROUTE, a={"url": provider.url}), outer_layer=TaggingLayer)
    assert proxy.post(f"/a{CHAT}", question()).status == 200
    assert proxy.only_call()[0].labels.tags == {"layer": "was here"}
    assert provider.seen[0].json["model"] == "routed-model"


def test_a_call_with_a_responder_is_limited_but_not_routed(start_proxy, upstream):
    provider = upstream(model)
    config = config_of(f"{ROUTE}[limits]\nrun_steps = 1", a={"url": provider.url})
    proxy = start_proxy(config, outer_layer=AnsweringLayer)
    first = proxy.post(f"/r/job/a{CHAT}", question())
    second = proxy.post(f"/r/job/a{CHAT}", question())
    assert first.json == {"from": "the layer"}
    assert second.json["error"]["code"] == "run_limit"
    assert [exchange.decision for exchange in proxy.entries.exchanges()] == [None, None]
    assert provider.seen == []


def test_a_routed_call_is_freed_without_the_garbage_collector(start_proxy, upstream):
    proxy = start_proxy(config_of(ROUTE, a={"url": upstream(model).url}))
    gc.collect()
    gc.disable()
    try:
        assert proxy.post(f"/a{CHAT}", question()).status == 200
        wait_for(lambda: not any(isinstance(item, AttemptRunner) for item in gc.get_objects()), patience=10)
    finally:
        gc.enable()

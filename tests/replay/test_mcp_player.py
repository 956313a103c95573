"""What a taped MCP server does beyond answering."""

import asyncio
import json

from playhead.journal.scrub import Scrubber
from playhead.replay.matching.matcher import Matcher
from playhead.replay.options import ReplayOptions
from playhead.replay.player import Player
from playhead.replay.transport import ReplayTransport
from playhead.schemas.exchange import Fault, Request
from playhead.schemas.marks import REDACTED
from playhead.schemas.settings import Config
from support.builders import recording_of
from support.calls import send_through
from support.stories import Story

SESSION = (("mcp-session-id", "s"),)
ROME = {"city": "Rome"}


def stage_of(story):
    player = Player(Matcher(recording_of(*story.exchanges), []), Scrubber(), keep_ids=True)
    return ReplayTransport(ReplayOptions(), Config(), player)


async def ask(stage, method, id=1, upstream="trip", **params):
    body = json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params}).encode()
    answer = await send_through(stage, upstream, Request("POST", "", (), body))
    return answer.status, json.loads((await answer.read())[0])


def test_lists_come_in_turn_and_then_repeat_while_a_call_is_played_once():
    story = Story()
    for name in ("old", "new"):
        story.rpc("tools/list", {}, result={"tools": [{"name": name}]})
    story.mcp("book", {}, "booked")
    stage = stage_of(story)

    async def client():
        lists = [(await ask(stage, "tools/list"))[1]["result"]["tools"][0]["name"] for _ in range(3)]
        assert lists == ["old", "new", "new"]
        assert (await ask(stage, "server/discover"))[1]["error"]["code"] == -32601
        assert (await ask(stage, "tools/call", upstream="other", name="book"))[0] == 400
        assert [(await ask(stage, "tools/call", name="book"))[0] for _ in range(2)] == [200, 400]
        assert (await ask(stage, "tools/call", name="cancel"))[0] == 400

    asyncio.run(client())
    assert [(miss.kind, miss.tool) for miss in stage.player.misses] == [
        ("differs", "book"),
        ("already_used", "book"),
        ("nothing_like_it", "cancel"),
    ]


def test_an_event_stream_holds_each_message_until_the_call_before_it():
    changed = b'data: {"jsonrpc":"2.0","method":"notifications/tools/list_changed"}\r\n\r\n'
    story = Story()
    story.http(
        "", changed, headers=SESSION, fault=Fault("abandoned", ""), arrivals=((len(changed), 1050.0),), seconds=9
    )
    story.mcp("unlock", {}, "ok")
    story.mcp("book", {}, "ok")
    stage = stage_of(story)

    async def client():
        stream = await send_through(stage, "trip", Request("GET", "", SESSION))
        first = asyncio.ensure_future(stream.read())
        await ask(stage, "tools/call", name="book")
        for _ in range(10):
            await asyncio.sleep(0)
        assert not first.done()
        await ask(stage, "tools/call", name="unlock")
        assert await first == (changed, False)
        assert (await send_through(stage, "trip", Request("GET", "", SESSION))).status == 405

    asyncio.run(client())


def test_a_batch_gets_the_new_ids():
    def batch(first):
        return [
            {"jsonrpc": "2.0", "id": first + n, "method": "tools/call", "params": {"name": f"t{n}"}} for n in (0, 1)
        ]

    story = Story()
    story.http("", [{"jsonrpc": "2.0", "id": n, "result": {"of": n}} for n in (2, 1)], batch(1), "POST")

    async def client():
        answer = await send_through(stage_of(story), "trip", Request("POST", "", (), json.dumps(batch(7)).encode()))
        return [(one["id"], one["result"]["of"]) for one in json.loads((await answer.read())[0])]

    assert asyncio.run(client()) == [(8, 2), (7, 1)]


def test_a_subscription_names_the_new_request():
    def events(id):
        note = {"jsonrpc": "2.0", "method": "notifications/subscriptions/acknowledged"}
        return note | {"params": {"_meta": {"io.modelcontextprotocol/subscriptionId": id}}}

    story, listen = Story(), {"jsonrpc": "2.0", "method": "subscriptions/listen"}
    story.http("", json.dumps(events(1)).encode(), listen | {"id": 1}, "STDIO", fault=Fault("abandoned", ""))

    async def client():
        request = Request("STDIO", "", (), json.dumps(listen | {"id": "b"}).encode())
        return await (await send_through(stage_of(story), "trip", request)).read()

    assert json.loads(asyncio.run(client())[0]) == events("b")


def test_a_redaction_marker_from_the_tape_matches_the_value_it_replaced():
    story = Story()
    story.mcp("open", {"door": "code 4711 please"}, "opened")
    assert (
        asyncio.run(ask(stage_of(story), "tools/call", name="open", arguments={"door": f"code {REDACTED} please"}))[0]
        == 200
    )

"""A changed agent never replays as `same`, and an unchanged one does. Each agent reads its change from CHANGE."""

import json
import sys
import textwrap

import pytest

from support.http import JSON
from support.provider import says

pytestmark = pytest.mark.slow

PRELUDE = """
import asyncio, concurrent.futures, dataclasses, json, os, sqlite3, subprocess, sys, threading, time, urllib.request
import playhead

CHANGED = bool(os.environ.get("CHANGE"))
SERVICE = os.environ["SERVICE_URL"]

def get(path):
    return urllib.request.urlopen(SERVICE + path).read().decode()

question = json.dumps({"model": "m", "messages": [{"role": "user", "content": "Hello"}]}).encode()
urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", question).read()
"""


@pytest.fixture
def recorded(workspace, upstream):
    """Records a script, and returns a function that replays it and gives the report."""

    def record(script):
        agent = workspace.folder / "agent.py"
        agent.write_text(PRELUDE + textwrap.dedent(script))
        service = upstream(lambda request: (200, JSON, {}))
        command = [sys.executable, agent]
        workspace.record(upstream(says("Hi")), *command, options=["--via", "SERVICE_URL"], SERVICE_URL=service.url)

        def replay(*flags, exits, **env):
            done = workspace.cli(
                "replay", "trip.jsonl", "--report", "r.json", *flags, "--", *command, exits=exits, **env
            )
            return json.loads((workspace.folder / "r.json").read_text()) | {"stderr": done.stderr}

        return replay

    return record


def test_every_usual_way_to_make_a_call_is_known_to_be_inside_its_hook(recorded):
    replay = recorded("""
        pool = concurrent.futures.ThreadPoolExecutor(1)
        pool.submit(int).result()

        @playhead.tool
        async def search():
            import aiohttp, httpx2, requests

            get("/urllib")
            requests.get(SERVICE + "/requests")
            httpx2.get(SERVICE + "/httpx")
            async with httpx2.AsyncClient() as client:
                await asyncio.create_task(client.get(SERVICE + "/async-httpx"))
            async with aiohttp.ClientSession() as session:
                await (await session.get(SERVICE + "/aiohttp")).read()
            (thread := threading.Thread(target=get, args=["/thread"])).start()
            thread.join()
            pool.submit(get, "/pool").result()

        asyncio.run(search())
        pool.submit(get, "/afterwards").result()
    """)
    report = replay(exits=0)
    assert (len(report["spared_steps"]), report["unverified_steps"], report["recorded"]) == (7, [], 3)


def test_a_call_that_only_ran_beside_a_hook_is_not_taken_for_its_own(recorded):
    replay = recorded("""
        began, audited = threading.Event(), threading.Event()

        @playhead.tool
        def search():
            began.set()
            audited.wait()

        def audit():
            if os.environ.get("PLAYHEAD_REPLAY") or began.wait():
                get("/audit")
                audited.set()

        (beside := threading.Thread(target=None if CHANGED else audit)).start()
        search()
        beside.join()
    """)
    replay(exits=0)
    report = replay(exits=3, CHANGE="1")
    assert (report["verdict"], report["unverified_steps"]) == ("inconclusive", [3])
    assert "--allow-unverified" in report["reason"]
    assert replay("--allow-unverified", exits=0, CHANGE="1")["unverified_steps"] == [3]


OBJECTS = {
    "objects.order.amount": """
        class Order:
            def __init__(self, amount):
                self.amount = amount

        playhead.tool(lambda order: "refunded", name="refund")(Order(9000 if CHANGED else 10))
    """,
    "objects.self.owner.name": """
        class Person:
            __slots__ = ["name"]

        class Account:
            def __init__(self, name):
                self.owner, self.url, self.api_key = Person(), SERVICE, os.environ["OPENAI_API_KEY"]
                self.owner.name, self.db, self.lock = name, sqlite3.connect(":memory:"), threading.Lock()
                self.calls, self.history = 0, []

            @playhead.tool
            def close(self, why):
                self.calls += 1
                self.history.append(time.time())
                self.last = why

        account = Account("alice")
        account.close("first")
        account.history.append("noted")
        account.owner.name = "bob" if CHANGED else "carol"
        account.close("second")
    """,
    "objects.self.owner": """
        @dataclasses.dataclass
        class Account:
            owner: str

            def close(self):
                pass

        playhead.tool(Account("bob" if CHANGED else "alice").close)()
    """,
}


@pytest.mark.parametrize("path", OBJECTS)
def test_an_objects_plain_data_is_compared(recorded, path):
    replay = recorded(OBJECTS[path])
    replay(exits=0)
    assert replay(exits=1, CHANGE="1")["misses"][0]["path"] == path


def test_what_the_hook_now_ignores_is_ignored_on_the_tape_too(recorded):
    replay = recorded("""
        class Desk:
            def __init__(self):
                self.opened = time.time()

            @playhead.tool(ignore=["self.opened", "db"] if CHANGED else [])
            def book(self, db):
                pass

        Desk().book(sqlite3.connect(":memory:"))
    """)
    assert 'add ignore=["self.opened"]' in replay(exits=1)["stderr"]
    replay(exits=0, CHANGE="1")


def test_a_connection_that_is_not_ignored_is_unverified(recorded):
    report = recorded('playhead.tool(lambda db: 1, name="look")(sqlite3.connect(":memory:"))')(exits=3)
    assert report["uncompared_steps"] == [2]
    assert "'db' could not be compared" in report["reason"]


@pytest.mark.parametrize(
    ("before", "after", "exits"),
    [
        ("/get?key=alice", "/get?key=bob", 1),
        ("/price?token=USDC-coin", "/price?token=WETH-coin", 1),
        ("/get?key=7c1f0b9e4d2a6835aa", "/get?key=5d1f0b9e4d2a6835bb", 3),
        ("/webhooks/7c1f0b9e4d2a6835aa", "/webhooks/5d1f0b9e4d2a6835bb", 3),
        ("/get?api_key=7c1f0b9e4d2a6835aa", "/get?api_key=another", 0),
    ],
)
def test_a_value_that_was_removed_from_a_url_still_counts_unless_it_is_surely_a_key(
    workspace, recorded, before, after, exits
):
    replay = recorded(f"get(os.environ.get('CHANGE', {before!r}))")
    assert before[-5:] not in (workspace.folder / "trip.jsonl").read_text()
    replay(exits=0)
    replay(exits=exits, CHANGE=after)


@pytest.mark.parametrize(("marked", "exits"), [("true", 1), ("false", 0)])
def test_the_order_of_side_effects_counts(workspace, recorded, marked, exits):
    workspace.configure(f"[tools]\nback_up.side_effects = true\nwipe.side_effects = {marked}\n")
    replay = recorded("""
        tools = [playhead.tool(lambda: "ok", name=name) for name in ("back_up", "wipe")]
        for tool in reversed(tools) if CHANGED else tools:
            tool()
    """)
    replay(exits=0)
    reason = replay(exits=exits, CHANGE="1")["reason"]
    assert ("wipe (step 3) now comes before back_up (step 2)" in reason) == bool(exits)


def test_a_model_that_was_never_asked_is_not_the_same(workspace, recorded):
    report = recorded("")("--model", "openai/other", "--live-from", "miss", exits=3)
    assert "openai/other was never asked" in report["reason"]


def test_what_hooks_do_to_their_objects_is_no_change(recorded):
    replay = recorded("""
        @dataclasses.dataclass(slots=True)
        class Tools:
            cache: dict
            steps: int = 0
            openai_key: str = os.environ["OPENAI_API_KEY"]

            @playhead.tool
            def look(self, city):
                self.steps += 1
                self.cache[city] = "sun"

        cache = {}
        for tools in (Tools(cache), Tools(cache)):
            for city in ("Rome", "Oslo"):
                tools.steps += 1
                tools.look(city)
    """)
    assert replay(exits=0)["unverified_steps"] == []


def test_an_object_that_changes_during_another_call_is_not_taken_for_the_same(recorded):
    replay = recorded("""
        class Account:
            @playhead.tool
            async def watch(self):
                await asyncio.sleep(1)

            @playhead.tool
            async def pay(self):
                pass

        async def main():
            account = Account()
            watching = asyncio.create_task(account.watch())
            await asyncio.sleep(0.5)
            account.owner = "Bob" if CHANGED else "Alice"
            await account.pay()
            await watching

        asyncio.run(main())
    """)
    replay(exits=0)
    assert "'self.owner' differs" in replay(exits=3, CHANGE="1")["reason"]

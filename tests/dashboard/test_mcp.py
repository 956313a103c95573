"""`/mcp`, as the official client sees it."""

import asyncio
import re

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from playhead.config.home import Home
from playhead.dashboard.mcp_tools import MAX_CHARACTERS
from playhead.formats.tape import read_tape
from support.http import JSON, fetch
from support.journals import write
from support.site import failed_booking, long_story, site_in
from support.stories import Story
from support.team import add_key, team_site

pytestmark = pytest.mark.slow

TOKEN = "t" * 40
REPORT = "".join(f"line {number} of the report\n" for number in range(3000))


def use(site, work, token=TOKEN, mode="auto"):
    async def connect():
        url = f"http://127.0.0.1:{site.serve.dashboard_port}/mcp"
        async with (
            httpx2.AsyncClient(headers={"authorization": f"Bearer {token}"}, trust_env=False, timeout=60) as http,
            Client(streamable_http_client(url, http_client=http), mode=mode) as client,
        ):
            return await work(client)

    return asyncio.run(connect())


def call(site, name, token=TOKEN, is_error=False, **arguments):
    result = use(site, lambda client: client.call_tool(name, arguments), token)
    [content] = result.content
    assert result.is_error == is_error, content.text
    return content.text


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with site_in(tmp_path_factory.mktemp("mcp"), PLAYHEAD_TOKEN=TOKEN) as site:
        talk = (story := Story("report-1")).talk("Read \x1b[2J this \ud83d", "You read reports.", ["read"])
        talk.uses("read", REPORT)
        talk.says("It is long.")
        for each in (failed_booking("trip-1"), long_story("long-1", 120, "found " * 100)[0], story):
            write(Home(site.workspace.home), *each.exchanges, events=each.events)
        yield site


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_every_tool_is_read_only_and_described(site, mode):
    tools = use(site, lambda client: client.list_tools(), mode=mode).tools
    assert [tool.name for tool in tools] == ["search_runs", "list_failures", "why", "get_run", "get_step", "get_tape"]
    for tool in tools:
        assert tool.annotations.read_only_hint
        assert tool.description
        assert all(parameter["description"] for parameter in tool.input_schema["properties"].values())


def test_a_failure_is_found_and_explained(site):
    cause, run = call(site, "list_failures").splitlines()[1].split()[1:3]
    assert run == "trip-1"
    assert [row.split()[0] for row in call(site, "search_runs", cause=cause).splitlines()[1:]] == ["trip-1"]
    assert "book_hotel" in call(site, "why", run="trip")
    assert "Error: no rooms" in call(site, "get_step", run=run, step=4)


def test_a_search_comes_in_pages(site):
    first = call(site, "search_runs", limit=2)
    rest = call(site, "search_runs", cursor=re.search(r'cursor="(.+)"', first)[1])
    assert sorted(re.findall(r"^\w+-1", f"{first}\n{rest}", re.MULTILINE)) == ["long-1", "report-1", "trip-1"]
    assert "report-1" in call(site, "search_runs", query="LINE 2999 of")
    assert call(site, "search_runs", query="zebrafinch") == "No run matches."


def test_a_long_run_comes_in_parts_that_leave_out_no_step(site):
    numbers, arguments = [], {}
    while True:
        text = call(site, "get_run", run="long-1", **arguments)
        assert len(text) < MAX_CHARACTERS + 200
        numbers += map(int, re.findall(r"^ *(\d+)\. ", text, re.MULTILINE))
        if not (more := re.search(r"from_step=(\d+)\.$", text)):
            break
        arguments = {"from_step": int(more[1])}
    assert numbers == list(range(1, 241))


def test_a_long_step_can_be_read_to_its_end(site):
    whole, offset = "", 0
    while more := re.search(
        r"\n\n[\d,]+ characters follow. Call again with offset=(\d+)\.$",
        text := call(site, "get_step", run="report-1", step=2, full=True, offset=offset),
    ):
        whole += text[: more.start()]
        offset = int(more[1])
    assert re.findall(r"line \d+ of the report", whole + text) == REPORT.splitlines()


def test_recorded_text_cannot_control_a_terminal(site):
    assert "Read \\x1b[2J this \ufffd" in call(site, "get_run", run="report-1")


def test_a_short_tape_is_included_and_a_long_one_is_linked(site, tmp_path):
    (tmp_path / "trip.jsonl").write_text(call(site, "get_tape", run="trip-1").split("\n\n", 1)[1])
    assert len(read_tape(tmp_path / "trip.jsonl")) == 3

    answer = call(site, "get_tape", run="long-1")
    assert answer.endswith("The tape is too long to include here.")
    assert site.get(re.search(r"/api/\S+", answer)[0], {"authorization": f"Bearer {TOKEN}"}).text.count("\n") > 120


@pytest.mark.parametrize(
    ("name", "arguments", "advice"),
    [
        ("get_run", {"run": "nothing"}, "there is no run 'nothing'"),
        ("get_step", {"run": "trip-1", "step": 9}, "numbered 1 to 5"),
        ("get_step", {"run": "trip-1", "step": 1, "offset": 10**6}, "smaller offset"),
        ("search_runs", {"since": "yesterday"}, "7d"),
        ("search_runs", {"limit": 10**6}, "50"),
    ],
)
def test_a_mistake_is_explained(site, name, arguments, advice):
    assert advice in call(site, name, is_error=True, **arguments)


def test_a_request_without_the_token_is_refused(site):
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    refusal = fetch(site.serve.dashboard_port, "POST", "/mcp", message, JSON)
    assert refusal.status == 401
    assert "PLAYHEAD_TOKEN" in refusal.json["error"]["message"]


def test_a_key_reads_only_its_project_and_only_with_its_role(tmp_path):
    with team_site(tmp_path) as team:
        team.sender.chat("ticket-1", "Where is my parcel?")
        add_key(team, "hr-bot", "send", "hr").chat("ticket-1", "Salary of zebrafinch")
        viewer = team.viewer.secret

        assert "zebrafinch" in call(team, "search_runs", team.owner.secret)
        assert "zebrafinch" not in call(team, "search_runs", team.owner.secret, project="shop")
        assert call(team, "search_runs", viewer, project="hr") == "No run matches."
        assert [row.split()[0] for row in call(team, "search_runs", viewer).splitlines()[1:]] == ["@shop:ticket-1"]
        assert "Where is my parcel?" in call(team, "get_run", viewer, run="ticket-1")
        for name in ("get_run", "why", "get_tape"):
            assert "there is no run" in call(team, name, viewer, is_error=True, run="@hr:ticket-1")
        assert team.sender.post("/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}).status == 403

"""Walks every route of a real `serve` as the members of one project, while another project is full of a canary."""

import re
import threading
from typing import NamedTuple
from urllib.parse import quote

import pytest

from playhead.config.home import Home
from playhead.evals.experiments.report import ExperimentReport, VariantReport
from playhead.schemas.exchange import now
from support.http import JSON, PATIENCE, wait_for
from support.projects import CANARY, project_story, write_stories
from support.provider import completion, question
from support.route_walk import Owned, list_command_probes, list_probes
from support.site import site_in
from support.team import TOKEN, KeyHolder

pytestmark = pytest.mark.slow

SETTINGS = """
[prices]
"*" = { input = 1000, output = 1000 }
[models]
one = { upstream = "openai", name = "m" }
[[routes]]
name = "all"
candidates = ["one"]
[[alerts]]
name = "zebrafinch-outage"
project = "hr"
metric = "error_rate"
above = 0.9
min_count = 1000
webhook = "PROVIDER/hook"
"""
# A fixed period, so that a figure changes only if the runs do.
PERIOD = {"since": "2026-01-01T00:00Z", "until": "2100-01-01T00:00Z"}
NOTHING = Owned("hr", *(f"made-up-{field}" for field in Owned._fields[1:]))
_TIME = re.compile(r"20\d\d-\d\d-\d\d[T ][\d:.%A]+")


class Walker(KeyHolder):
    """A key's holder who can send the walk's requests."""

    def read(self, url):
        reply = self.get(url)
        assert reply.status == 200, reply.text
        return reply

    def do(self, url, **body):
        reply = self.post(url, body)
        assert reply.status < 300, reply.text
        return reply.json

    def add_key(self, name, role, project):
        return Walker(self.site, self.do("/api/keys", name=name, role=role, project=project, day_budget_usd=900)["key"])

    def finish(self, job_id):
        return wait_for(lambda: (job := self.read(f"/api/jobs/{job_id}").json)["state"] != "running" and job)

    def answer(self, probe, owned=None):
        """Return the status, and the text without the current time and without the ids that the request gave."""
        reply = self.request(probe.method, probe.url, probe.body, probe.headers)
        text = _TIME.sub("TIME", f"{reply.headers['location']} {reply.body.decode('latin-1')}")
        for value in sorted(owned[1:] if owned else (), key=len, reverse=True):
            for spelling in (quote(quote(value, safe="")), quote(value, safe=""), quote(value), value):
                text = text.replace(spelling, "ID")
        return reply.status, text

    def read_lists(self):
        """Return every answer that needs no id."""
        probes = [probe for probe in list_probes(NOTHING, PERIOD) if not probe.names_an_id]
        return {(probe.route, probe.body): self.answer(probe) for probe in probes if _only_reads(probe)}

    def read_api(self):
        """Return the API's answers that need no id, but not the alerts, whose state changes by itself."""
        probes = [probe for probe in list_probes(NOTHING, PERIOD) if probe.route.startswith("GET /api/")]
        return {probe.route: self.answer(probe) for probe in probes if not (probe.names_an_id or "alerts" in probe.url)}


def _only_reads(probe):
    return probe.method == "GET" or probe.route.startswith(("POST /mcp", "POST /_pages/"))


class Team(NamedTuple):
    owner: Walker
    hr: Walker
    owned_by_hr: Owned
    strangers: dict
    lists_before: dict
    """What each stranger read before `hr` had anything."""
    lists_of_hr: dict


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with site_in(tmp_path_factory.mktemp("team"), SETTINGS, PLAYHEAD_TOKEN=TOKEN) as site:
        owner = Walker(site, TOKEN)
        strangers = {
            "shop's admin": owner.add_key("shop-admin", "admin", "shop"),
            "default's viewer": owner.add_key("old-hand", "view", "default"),
        }
        stories = [project_story(project, "parcel") for project in ("shop", "default")]
        write_stories(Home(site.workspace.home), stories)
        site.serve.settle()
        lists_before = {name: member.read_lists() for name, member in strangers.items()}

        hr = owner.add_key(f"{CANARY}-admin", "admin", "hr")
        owned = fill_project(site, hr)
        yield Team(owner, hr, owned, strangers, lists_before, hr.read_api())


def fill_project(site, hr):
    """Give `hr` one of everything. Its first run has the label, the user and the session of the other projects'."""
    stories = [project_story("hr", CANARY), project_story("hr", CANARY, label="passed", ok=True)]
    write_stories(Home(site.workspace.home), stories, [experiment_report().as_event(None, now(), "@hr:trial")])
    labels = {"x-playhead-token": hr.secret, "x-playhead-session": "chat-of-hr", "x-playhead-user": CANARY}
    site.answers_with(lambda request: (200, JSON, completion(CANARY, model=f"{CANARY}-1")))
    assert site.serve.post("/r/routed/openai/chat/completions", question(CANARY), labels).status == 200
    site.serve.settle()

    step = hr.read("/api/runs/ticket-1").json["steps"][0]
    hr.do("/api/runs/ticket-1/scores", ok=False, note=CANARY)
    replay = hr.finish(hr.do(f"/api/steps/{step['id']}/replay", system=CANARY)["run"])
    compared = hr.finish(hr.do("/api/comparisons?q=Sorry", model=f"openai/{CANARY}")["id"])
    assert (replay["state"], compared["state"]) == ("done", "done")

    release = threading.Event()
    site.answers_with(lambda request: release.wait(PATIENCE) and (200, JSON, completion(CANARY)))
    interrupted = hr.do("/api/comparisons?q=Sorry", model=f"openai/{CANARY}-2")
    wait_for(lambda: site.provider.seen)
    hr.do(f"/api/jobs/{interrupted['id']}/cancel")
    release.set()
    hr.finish(interrupted["id"])
    site.serve.settle()
    return Owned(
        project="hr",
        run=step["run"],
        step=step["id"],
        session="chat-of-hr",
        version=step["version"],
        policy=hr.read("/api/policies").json["policies"][0]["id"],
        replay=replay["id"],
        job=compared["id"],
        comparison=compared["result"]["comparison"],
        unfinished=hr.read("/api/comparisons").json["unfinished"][0]["id"],
        experiment="@hr:trial",
        key=f"{CANARY}-admin",
        alert=f"{CANARY}-outage",
    )


def experiment_report():
    texts = dict.fromkeys(("name", "description", "url", "baseline", "task_hash"), CANARY)
    unknown = ("successes", "success_rate", "mean_seconds", "mean_tokens", "mean_cost_usd", "cost_per_success")
    baseline = VariantReport(
        **dict.fromkeys(("tasks", "trials", "crashed", "timed_out", "unjudged"), 0),
        **dict.fromkeys(unknown),
        **{name: [] for name in ("changes", "models", "helped", "hurt")},
        tiers={},
        calls_per_module={},
        same_requests=False,
    )
    counts = dict.fromkeys(("tasks", "repeat", "planned", "trials", "resumed", "seed", "min_gain", "spent_usd"), 0)
    return ExperimentReport(
        id="@hr:trial",
        complete=False,
        measured_by=None,
        policy=None,
        warnings=[],
        variants={CANARY: baseline},
        **texts,
        **counts,
    )


STRANGERS = pytest.mark.parametrize("name", ["shop's admin", "default's viewer"])


@STRANGERS
def test_no_list_or_figure_changes_when_another_project_fills(team, name):
    for request, (status, text) in team.strangers[name].read_lists().items():
        assert status < 500, request
        assert CANARY not in text, request
        assert (status, text) == team.lists_before[name][request], request


def test_the_lists_do_show_the_canary_to_its_own_project(team):
    showing = {route for route, (_, text) in team.lists_of_hr.items() if CANARY in text}
    lists = "runs calls choices stats failures tools users sessions versions comparisons experiments jobs audit keys"
    assert showing >= {f"GET /api/{name}" for name in [*lists.split(), "budgets"]}
    assert CANARY in team.hr.read("/api/alerts").text


@STRANGERS
def test_another_projects_ids_are_answered_as_ids_that_do_not_exist(team, name):
    stranger = team.strangers[name]
    real_and_made_up = zip(list_probes(team.owned_by_hr), list_probes(NOTHING), strict=True)
    for real, made_up in real_and_made_up:
        if not real.names_an_id:
            continue
        status, text = stranger.answer(real, team.owned_by_hr)
        assert (status, text) == stranger.answer(made_up, NOTHING), real.route
        assert CANARY not in text, real.route
        # Any other refusal would mean that the request was invalid, and never reached the lookup.
        assert status in (303, 403, 404) or "there is no" in text, (real.route, status, text)
    if name == "shop's admin":  # who could have changed something
        assert team.hr.read_api() == team.lists_of_hr


def test_those_ids_do_open_for_their_own_project(team):
    # These need a run with an image, the trial of a fix, and an experiment with results.
    found_but_empty = ("/images/{key}", "/api/jobs/{id}/test.zip")
    for probe in list_probes(team.owned_by_hr):
        if probe.names_an_id and _only_reads(probe):
            status, text = team.hr.answer(probe)
            assert status < 400 or probe.route.endswith(found_but_empty), (probe.route, status, text)
            assert "there is no " not in text, probe.route


@pytest.mark.parametrize("query", [{"project": "hr"}, {"q": CANARY[1:], "user": "user-1", "kind": "tool"}])
def test_filters_and_shared_names_find_nothing_of_another_project(team, query):
    """All projects have this session and this label, and the latest run is hr's."""
    for probe in list_probes(NOTHING._replace(run="last", session="chat-1", replay="ticket-1"), query):
        if probe.route.startswith("GET /api/"):
            status, text = team.strangers["shop's admin"].answer(probe)
            assert status < 500, probe.url
            assert CANARY not in text, probe.url


def test_a_command_on_another_machine_neither_reads_nor_changes_another_project(team):
    guest = team.owner.add_key("guest", "admin", "guest")
    for probe in list_command_probes(team.owned_by_hr):
        status, text = guest.answer(probe, team.owned_by_hr)
        assert status < 500, (probe.route, text)
        assert CANARY not in text, probe.route
    assert team.hr.read_api() == team.lists_of_hr


def test_a_member_starts_work_only_on_and_in_their_own_project(team):
    ids = [run["id"] for run in team.owner.read("/api/runs?limit=1000").json["runs"]]
    assert sorted(run_id for run_id in ids if not run_id.startswith(("@hr:", "@guest:"))) == [
        "@shop:ticket-1",
        "ticket-1",
    ]
    assert len(ids) >= 8  # with hr's replay and the replays of its comparison

    refused = team.owner.post("/api/comparisons", {"model": "openai/other"})
    assert "a comparison covers one project" in refused.text


def test_only_the_owner_reads_the_metrics(team):
    assert [member.get("/metrics").status for member in (team.owner, team.hr)] == [200, 403]


def test_the_owners_filter_by_project_shows_what_a_member_sees(team):
    shop = team.strangers["shop's admin"]
    period = "since={since}&until={until}".format(**PERIOD)
    lists = "runs calls choices stats overview failures tools routes users sessions versions review evaluators"
    for path in [*(f"/api/{name}?{period}" for name in lists.split()), "/api/session?id=chat-1"]:
        assert team.owner.read(f"{path}&project=shop").json == shop.read(path).json, path


def test_pages_name_projects_only_for_those_who_see_several(team):
    for path in ("/", "/overview", "/runs/@shop:ticket-1"):
        assert "project=shop" in team.owner.read(path).text, path
        assert "project=" not in team.strangers["shop's admin"].read(path).text, path
    links = re.findall(r'href="(/(?:calls|failures)?\?[^"]*)"', team.owner.read("/tools?project=shop").text)
    assert links
    assert [link for link in links if "project=shop" not in link] == []


def test_a_run_opens_by_its_label_unless_that_is_ambiguous(team):
    members = [team.owner, team.hr, team.strangers["shop's admin"]]
    found = [member.read("/api/runs/ticket-1").json["id"] for member in members]
    assert found == ["ticket-1", "@hr:ticket-1", "@shop:ticket-1"]
    assert team.owner.read("/api/runs/passed").json["project"] == "hr"

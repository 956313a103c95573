"""The audit log: who changed what, and what the log outlasts."""

import json
from datetime import timedelta

import pytest

from playhead.config.home import Home
from playhead.journal.entries import EventEntry
from playhead.recorder.interventions import append_to_journal
from playhead.schemas.audit import Audited
from playhead.schemas.exchange import now
from support.processes import Workspace
from support.team import add_key, team_site

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with team_site(tmp_path_factory.mktemp("site")) as site:
        yield site


def summarize(page):
    return [(entry["by"], entry["action"], entry["detail"]) for entry in reversed(page["entries"])]


def changes(site, target):
    return summarize(site.admin.get(f"/api/audit?target={target}").json)


def test_the_log_names_who_made_each_change_and_outlasts_the_run(site):
    site.sender.chat("a", "My name is Zebrafinch")
    run = "/api/runs/@shop:a"
    site.viewer.post(f"{run}/scores", {"ok": False, "name": "tone", "value": 2, "note": "Rude to Zebrafinch"})
    assert [score["by"] for score in site.viewer.get(run).json["scores"]] == ["shop-viewer"]
    site.viewer.post(f"{run}/scores/remove", {"name": "tone"})
    site.viewer.submit("/review", run="@shop:a", action="pass")
    site.admin.post(f"{run}/stop", {"note": "Zebrafinch asked"})
    site.admin.post(f"{run}/resolve", {"note": "Told Zebrafinch"})
    site.workspace.cli("resolve", "@shop:a", "--resume", "--note", "Zebrafinch is happy")
    assert site.admin.request("DELETE", run).status == 200

    assert changes(site, "@shop:a") == [
        ("shop-viewer", "score", "tone: failed, 2"),
        ("shop-viewer", "remove_score", "tone"),
        ("shop-viewer", "score", "default: passed"),
        ("shop-admin", "stop", ""),
        ("shop-admin", "resolve", ""),
        ("owner", "resume", ""),
        ("shop-admin", "delete", ""),
    ]
    for path in ("/audit", "/api/audit"):
        text = site.admin.get(path).text
        assert "shop-viewer" in text
        assert "Zebrafinch" not in text


def test_a_body_cannot_name_its_author(site):
    site.sender.chat("b")
    for action in ("scores", "scores/remove", "stop", "resolve"):
        assert site.admin.post(f"/api/runs/@shop:b/{action}", {"by": "shop-viewer"}).status == 400
    assert (
        site.sender.report("/_playhead/scores", {"ok": True, "by": "shop-viewer"}, {"x-playhead-run": "b"}).status
        == 400
    )
    assert changes(site, "@shop:b") == []


def test_a_score_through_the_proxys_port_names_its_key(site):
    step = site.sender.chat("c")
    assert site.sender.report("/_playhead/scores", {"ok": True}, {"x-playhead-run": "c"}).status == 204
    assert site.sender.report("/_playhead/scores", {"value": 4, "name": "stars", "step": step}).status == 204
    assert site.sender.report("/_playhead/scores", {"ok": True}).status == 400
    add_key(site, "outsider", "send", "hr").report("/_playhead/scores", {"ok": False, "step": step})
    assert changes(site, "@shop:c") == [("bot", "score", "default: passed"), ("bot", "score", "stars: 4")]
    assert [score["by"] for score in site.viewer.get("/api/runs/@shop:c").json["scores"]] == ["bot", "bot"]


def test_an_admin_reads_only_the_log_of_their_project(site):
    add_key(site, "payroll", "view", "hr")
    assert changes(site, "payroll") == []
    assert site.admin.get("/api/audit?project=hr").json["entries"] == []
    assert summarize(site.owner.get("/api/audit?target=payroll").json) == [("owner", "create_key", "role view")]


def test_the_pages_of_the_log_join_up(site):
    whole = site.owner.get("/api/audit").json["entries"]
    first = site.owner.get("/api/audit?limit=2").json
    assert first["entries"] + site.owner.get(f"/api/audit?cursor={first['next']}").json["entries"] == whole


def test_the_log_waits_for_the_store_and_outlasts_keep_days_and_a_backup(tmp_path):
    with Workspace(tmp_path / "old") as old, Workspace(tmp_path / "new") as new:
        event = Audited("shop-admin", "delete", "gone", "default").as_event(None, now() - timedelta(days=400))
        append_to_journal(Home(old.home), EventEntry(event), EventEntry(event))
        old.cli("stop", "runaway", PLAYHEAD_STORE_URL=f"{old.nowhere}/playhead")
        old.cli("audit")
        old.cli("export", "--all", "-o", tmp_path / "backup.zip", PLAYHEAD_STORE_KEEP_DAYS="1")
        new.cli("import", tmp_path / "backup.zip")
        assert summarize(json.loads(new.cli("audit", "--json").stdout)) == [
            ("shop-admin", "delete", ""),
            ("owner", "stop", ""),
        ]
        assert "runaway" in new.cli("audit", "--action", "stop").stdout

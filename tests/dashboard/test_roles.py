"""What each role may do on the dashboard's port, and logins with a key."""

import contextlib
import html
import re
import socket
import threading
from unittest.mock import Mock

import pytest
from fastapi.routing import iter_route_contexts

from playhead.config.home import Home
from playhead.dashboard.app import build_app
from playhead.dashboard.auth import is_public
from playhead.dashboard.permissions import PermissionCheck
from playhead.proxy.access import Access
from playhead.schemas.callers import PERMISSIONS, Permission
from support.http import PATIENCE, wait_for
from support.journals import write
from support.provider import model
from support.site import failed_booking, payment
from support.team import KeyHolder, Member, add_key, manage_keys, team_site

pytestmark = pytest.mark.slow

# Every other route that is not a GET is for admins. Add one here only if it is meant for other roles.
OPEN_TO_VIEWERS = {
    "/api/runs/{id:path}/scores",
    "/api/runs/{id:path}/scores/remove",
    "/runs/{id:path}",
    "/review",
    "/logout",
    "/project",
    "/mcp",
    "/api/commands/read/{name}",
    "/api/commands/score/{name}",
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with team_site(tmp_path_factory.mktemp("site")) as site:
        for story in (failed_booking("@shop:booking"), payment("@shop:payment")):
            write(Home(site.workspace.home), *story.exchanges, events=story.events)
        yield site


@pytest.fixture
def routes(tmp_path):
    """The method, the path and the declared permissions of each route that needs a login."""
    services = Mock(access=Access())
    services.recorder.home = Home(tmp_path)
    found = []
    for route in iter_route_contexts(build_app(services, "secret").app.routes):
        if route.path != "/static" and not is_public(route.path):
            checks = [depends.dependency for depends in route.dependencies]
            needs = [check.permission for check in checks if isinstance(check, PermissionCheck)]
            found += [(method, route.path, needs) for method in route.methods]
    assert len(found) > 80
    return found


def test_every_route_declares_a_permission_and_only_admins_change_things(routes):
    assert [(method, path) for method, path, needs in routes if len(needs) != 1] == []
    changing = {path: needs for method, path, needs in routes if method != "GET"}
    assert {path for path, needs in changing.items() if needs != [Permission.MANAGE]} == OPEN_TO_VIEWERS


def test_every_route_refuses_the_wrong_role_and_an_unknown_key(site, routes):
    stranger = KeyHolder(site, "phk_" + "0" * 48)
    for method, pattern, [needs] in routes:
        path = re.sub(r"\{[\w:]+\}", "booking", pattern)
        assert (method, path, stranger.request(method, path).status) == (method, path, 401)
        for role, member in (("send", site.sender), ("view", site.viewer)):
            if needs not in PERMISSIONS[role]:
                response = member.request(method, path, b"not valid" if method == "POST" else None)
                assert (role, method, path, response.status) == (role, method, path, 403)
                assert "Book a room" not in response.text


def test_a_refusal_comes_before_the_body_is_read(site):
    head = f"POST /api/runs/booking/stop HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {site.viewer.secret}\r\n"
    with contextlib.closing(socket.create_connection(("127.0.0.1", site.serve.dashboard_port), 30)) as connection:
        connection.sendall(f"{head}content-length: 1000\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 403"


def test_a_viewer_scores_with_the_form_but_does_nothing_else_with_it(site):
    for action in ("stop", "resolve", "resume"):
        assert site.viewer.submit("/runs/@shop:payment", action=action, note="x").status == 403
    assert site.viewer.submit("/runs/@shop:payment", action="remove", name="by_card", source="evaluator").status == 403
    assert site.viewer.submit("/runs/@shop:payment", action="fail", name="tone").status == 303
    assert site.viewer.submit("/runs/@shop:payment", action="remove", name="tone").status == 303


@pytest.mark.parametrize("page", ["/", "/runs/@shop:booking", "/runs/@shop:payment", "/failures", "/comparisons"])
def test_a_viewer_is_offered_nothing_that_would_be_refused(site, page):
    viewer = site.viewer.log_in()
    text = viewer.get(page).text
    assert "Viewer of shop" in text
    assert not re.search(r'value="(stop|resolve|resume)"|data-start="/', text)
    links = {html.unescape(link) for link in re.findall(r'href="(/[^"#]*)', text)}
    assert [link for link in links if viewer.get(link).status == 403] == []


def test_only_an_admin_is_offered_the_controls_of_a_replay_and_a_job(site):
    def find_controls(member, page):
        return set(re.findall(r"Stop the replay|Try another change|Cancel(?=<)|Resume(?=<)", member.get(page).text))

    def check_controls(page, expected):
        assert site.viewer.get(page).status == 200
        assert (find_controls(site.admin, page), find_controls(site.viewer, page)) == (expected, set())

    step = site.sender.chat("slow", "A slow question")
    release = threading.Event()
    site.answers_with(lambda request: release.wait(PATIENCE) and model(request))
    replay = site.admin.post(f"/api/steps/{step}/replay", {"system": "Be brief."}).json["run"]
    job = site.admin.post("/api/comparisons?q=slow", {"model": "openai/other"}).json["id"]
    wait_for(lambda: len(site.provider.seen) == 2)
    check_controls(f"/diff?b={replay}", {"Stop the replay"})
    check_controls(f"/jobs/{job}", {"Cancel"})

    site.admin.post(f"/api/jobs/{job}/cancel", {})
    release.set()
    wait_for(lambda: all(job["state"] != "running" for job in site.admin.get("/api/jobs").json["jobs"]))
    check_controls(f"/diff?b={replay}", {"Try another change"})
    check_controls(f"/jobs/{job}", {"Resume"})


def test_an_admin_is_offered_the_controls(site):
    text = site.admin.log_in().get("/runs/@shop:booking").text
    for offer in ("Admin of shop", "Replay from here", 'href="/delete', 'href="/audit"'):
        assert offer in text


def test_a_sending_key_scores_its_projects_runs_and_learns_nothing_of_them(site):
    site.sender.chat("ticket-1")
    site.owner.chat("private")
    response = site.sender.post("/api/runs/ticket-1/scores", {"ok": True})
    assert (response.status, response.json) == (201, {"id": "@shop:ticket-1"})
    for name in ("private", "last", "tick"):
        assert site.sender.post(f"/api/runs/{name}/scores", {"ok": True}).status == 404


def test_a_sending_key_cannot_log_in(site):
    response = Member(site, {}).submit("/login", token=site.sender.secret)
    assert (response.status, response.headers["set-cookie"]) == (403, None)
    assert "can only send" in response.text


def test_a_login_ends_with_its_key_even_if_the_name_is_used_again(site):
    holder = add_key(site, "leaver", "view")
    browser = holder.log_in()
    assert holder.secret not in browser.headers["cookie"]
    assert browser.get("/api/runs").status == 200
    manage_keys(site).revoke("leaver")
    add_key(site, "leaver", "admin")
    assert (browser.get("/api/runs").status, holder.get("/api/runs").status) == (401, 401)
    assert Member(site, {}).submit("/login", token=holder.secret).status == 401


def test_a_cookie_without_its_key_is_not_the_owners(site):
    expires, login_id, _key_id, signature = site.viewer.log_in().headers["cookie"].split(".")
    assert Member(site, {"cookie": f"{expires}.{login_id}.{signature}"}).get("/api/runs").status == 401

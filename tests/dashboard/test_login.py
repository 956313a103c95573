"""Access to a dashboard that has a token: bearer tokens, logins, and requests from other sites."""

import re
import sys
from datetime import timedelta
from urllib.parse import urlencode

import pytest

from playhead.dashboard import auth, logins
from playhead.schemas.exchange import now
from support.http import fetch, wait_for
from support.processes import SMALL_AGENT
from support.provider import question
from support.site import site_in

TOKEN = "3f1c9a7e5b2d4086aa17"
BEARER = {"authorization": f"Bearer {TOKEN}"}
OWN_PAGE = {"origin": "http://playhead.example.com", "host": "playhead.example.com"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with site_in(tmp_path_factory.mktemp("site"), PLAYHEAD_TOKEN=TOKEN) as site:
        sent = site.serve.post("/r/mine/openai/chat/completions", question("Private"), {"x-playhead-token": TOKEN})
        site.step = sent.step
        site.serve.settle()
        yield site


def post(site, path, headers, **form):
    return fetch(site.serve.dashboard_port, "POST", path, urlencode(form).encode(), headers)


def login_cookie(site):
    return {"cookie": post(site, "/login", OWN_PAGE, token=TOKEN).headers["set-cookie"].partition(";")[0]}


@pytest.mark.slow
def test_every_route_but_healthz_requires_the_token(site):
    routes = site.get("/api/openapi.json", BEARER).json["paths"]
    assert len(routes) > 25
    pages = {path: ["get"] for path in ("/", "/runs/mine", "/docs", "/nowhere")}
    for path, methods in (routes | pages).items():
        path = re.sub(r"\{\w+\}", "mine", path)
        for headers in ({}, {"authorization": "Bearer wrong"}, {"cookie": f"{auth.SESSION_COOKIE}={TOKEN}"}):
            for method in methods:
                response = fetch(site.serve.dashboard_port, method.upper(), path, None, headers)
                assert (path, response.status) == (path, 200 if path == "/healthz" else 401)
                assert "Private" not in response.text
    assert post(site, "/_store/query", BEARER).status == 401
    assert site.get("/static/../api/runs").status == 404


def test_a_login_leads_back_to_the_page_and_its_cookie_is_not_the_token(site):
    assert 'name="next" value="/runs/mine?start=0"' in site.get("/runs/mine?start=0").text
    wrong = post(site, "/login", OWN_PAGE, token="wröng", next="/runs/mine")
    assert (wrong.status, wrong.headers["set-cookie"]) == (401, None)
    response = post(site, "/login", OWN_PAGE, token=f" {TOKEN}\n", next="/runs/mine")
    assert (response.status, response.headers["location"]) == (303, "/runs/mine")
    cookie = response.headers["set-cookie"]
    assert "HttpOnly" in cookie
    assert "SameSite=lax" in cookie
    assert "Secure" not in cookie
    assert TOKEN not in cookie
    secure = post(site, "/login", OWN_PAGE | {"origin": "https://playhead.example.com"}, token=TOKEN)
    assert "Secure" in secure.headers["set-cookie"]
    page = site.get("/runs/mine", login_cookie(site))
    assert "Private" in page.text
    assert page.headers["cache-control"] == "no-store"


@pytest.mark.parametrize(
    "destination", ["//elsewhere.test", "/\\elsewhere.test", "https://elsewhere.test", "/\t/x", "/logout"]
)
def test_a_login_never_leads_to_another_site(site, destination):
    assert post(site, "/login", OWN_PAGE, token=TOKEN, next=destination).headers["location"] == "/"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (OWN_PAGE, 303),
        ({"origin": "https://playhead.example.com", "x-forwarded-host": "playhead.example.com"}, 303),
        ({"origin": "https://playhead.example.com", "sec-fetch-site": "same-origin"}, 303),
        ({}, 403),
        (OWN_PAGE | {"origin": "null"}, 403),
        (OWN_PAGE | {"origin": "http://playhead.example.com:8080"}, 403),
        (OWN_PAGE | {"origin": "http://wiki.example.com", "sec-fetch-site": "same-site"}, 403),
        ({"origin": "http://localhost:3000"}, 403),
    ],
)
def test_only_the_dashboards_own_pages_can_act_with_a_login(site, headers, status):
    assert post(site, "/runs/mine", login_cookie(site) | headers, action="pass").status == status


def test_a_link_from_another_site_can_be_followed(site):
    assert site.get("/runs/mine", login_cookie(site) | {"sec-fetch-site": "cross-site"}).status == 200
    as_an_image = {"sec-fetch-site": "same-site", "sec-fetch-mode": "no-cors"}
    assert site.get("/runs/mine", login_cookie(site) | as_an_image).status == 403


def test_a_session_ends_when_it_expires_or_the_token_changes():
    cookie = logins.new_login(TOKEN, now())
    assert logins.read_login(cookie, TOKEN, now() + timedelta(days=6))
    assert not logins.read_login(cookie, TOKEN, now() + timedelta(days=8))
    assert not logins.read_login(cookie, "another", now())
    assert not logins.read_login(f"9{cookie}", TOKEN, now())


def test_logging_out_ends_that_login_for_a_copy_of_its_cookie_and_no_other(site):
    ended, other = login_cookie(site), login_cookie(site)
    assert post(site, "/logout", ended | OWN_PAGE).status == 303
    assert (site.get("/api/runs", ended).status, site.get("/api/runs", other).status) == (401, 200)


@pytest.mark.slow
def test_a_logout_outlasts_a_restart(tmp_path):
    with site_in(tmp_path, PLAYHEAD_TOKEN=TOKEN) as site:
        ended, other = login_cookie(site), login_cookie(site)
        post(site, "/logout", ended | OWN_PAGE)
        site.serve.stop()
        site.start()
        assert (site.get("/api/runs", ended).status, site.get("/api/runs", other).status) == (401, 200)


@pytest.mark.parametrize("headers", [{}, {"origin": "http://localhost:3000"}, {"sec-fetch-site": "same-site"}])
def test_another_site_cannot_delete_with_a_login(site, headers):
    headers = login_cookie(site) | headers
    assert fetch(site.serve.dashboard_port, "DELETE", "/api/runs/mine", None, headers).status == 403
    assert post(site, "/delete", headers, run="mine").status == 403
    assert site.get("/api/runs/mine", BEARER).status == 200


def test_commands_gates_and_private_proxies_work_with_a_token(site):
    workspace, url = site.workspace, f"http://127.0.0.1:{site.serve.port}"
    assert workspace.show("mine")["title"] == "Private"
    assert 'x-playhead-token: $PLAYHEAD_TOKEN"' in site.get(f"/_pages/steps/{site.step}/curl", BEARER).text
    gate = [sys.executable, "-c", "import playhead; playhead.check('polite', True, run='mine')"]
    assert workspace.spawn(gate, {"PLAYHEAD_URL": url, "PLAYHEAD_TOKEN": TOKEN}).wait() == 0
    assert [gate["name"] for gate in workspace.show("mine")["gates"]] == ["polite"]
    workspace.cli("run", "--", *SMALL_AGENT, "Hello", OPENAI_API_KEY="none", OPENAI_BASE_URL=f"{url}/openai")
    elsewhere = {"PLAYHEAD_HOME": str(workspace.folder / "laptop"), "PLAYHEAD_URL": url, "PLAYHEAD_TOKEN": TOKEN}
    workspace.cli(
        "run", "--", *SMALL_AGENT, "Hello", OPENAI_API_KEY="none", OPENAI_BASE_URL=f"{url}/openai", **elsewhere
    )
    assert len(site.provider.seen) == 3
    assert workspace.files_holding(TOKEN) == []


@pytest.mark.slow
def test_a_logout_holds_on_another_instance_with_the_same_store(tmp_path, server_url):
    env = {"PLAYHEAD_TOKEN": TOKEN, "PLAYHEAD_STORE_URL": server_url}
    with site_in(tmp_path / "a", **env) as first, site_in(tmp_path / "b", **env) as second:
        ended, other = login_cookie(first), login_cookie(first)
        assert second.get("/api/runs", ended).status == 200
        post(first, "/logout", ended | OWN_PAGE)
        wait_for(lambda: second.get("/api/runs", ended).status == 401)
        assert second.get("/api/runs", other).status == 200

"""Single sign-on through a trusted reverse proxy."""

import pytest
from fastapi import HTTPException
from starlette.datastructures import Headers

from playhead.config.home import Home
from playhead.config.load import load_config
from playhead.dashboard import sign_on
from playhead.schemas.callers import Caller
from playhead.schemas.errors import PlayheadError
from playhead.schemas.sign_on import SignOnGroup, SignOnSettings
from support.http import wait_for
from support.provider import question
from support.site import site_in
from support.team import Member, add_key

SETTINGS = """
[sign_on]
trusted_proxies = ["127.0.0.1"]
groups = [
  { name = "support", role = "view", project = "shop" },
  { name = "people", role = "admin", project = "hr" },
]
"""
GROUPS = (
    SignOnGroup("support", "view", "shop"),
    SignOnGroup("büro", "admin", "shop"),
    SignOnGroup("interns", "view", "shop"),
    SignOnGroup("auditors", "view", "*"),
    SignOnGroup("platform", "admin", "*"),
)
RULES = SignOnSettings(("10.0.1.0/24", "::1"), GROUPS)


def read(*names, groups=()):
    raw = [(b"x-forwarded-email", name.encode()) for name in names]
    raw += [(b"x-forwarded-groups", value.encode()) for value in groups]
    return sign_on.read_callers(RULES, Headers(raw=raw))


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        (["other, support"], [("view", "shop")]),
        (["interns,büro", "support"], [("admin", "shop")]),
        (["büro,auditors"], [("view", None), ("admin", "shop")]),
        (["support,platform,auditors"], [("admin", None)]),
    ],
)
def test_a_person_has_the_highest_role_of_their_groups_in_each_project(groups, expected):
    assert read("zoë@example.com", groups=groups) == [Caller("zoë@example.com", *each) for each in expected]


@pytest.mark.parametrize(
    ("names", "groups", "message"),
    [
        (["a@example.com"], ["Support,sales"], r"none of your groups \(Support, sales\)"),
        (["a@example.com"], [], "sent no groups in X-Forwarded-Groups"),
        (["a@example.com", "b@example.com"], ["support"], "came twice"),
        (["owner"], ["support"], "cannot use"),
    ],
)
def test_a_refusal_says_why(names, groups, message):
    with pytest.raises(HTTPException, match=f"403: .*{message}"):
        read(*names, groups=groups)


def test_only_the_listed_peers_are_trusted():
    peers = ["10.0.1.7", "::ffff:10.0.1.7", "::1", "10.0.2.7", "127.0.0.1", ""]
    assert [peer for peer in peers if sign_on.is_trusted_proxy(RULES, peer)] == peers[:3]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("127.0.0.1", "proxy.internal", r"trusted_proxies\[1\] is not an IP address"),
        ("127.0.0.1", "0.0.0.0/0", "would let anyone"),
        ("trusted_proxies", "trusted_proxy", "Did you mean trusted_proxies"),
        (', project = "shop"', "", r"groups\[1\] lacks project"),
        ('"shop"', '"My Shop"', "cannot be a project's name"),
        ('"view"', '"send"', "role has a wrong value"),
        ('"support"', '"cn=support,dc=example"', "would never match"),
    ],
)
def test_wrong_settings_are_explained(tmp_path, old, new, message):
    home = Home(tmp_path)
    home.config.write_text(SETTINGS.replace(old, new))
    with pytest.raises(PlayheadError, match=message):
        load_config(home, {})


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with site_in(tmp_path_factory.mktemp("site"), SETTINGS) as site:
        site.serve.settle()
        for project in ("shop", "hr"):
            add_key(site, "bot", "send", project).chat("ticket")
        yield site


def person(site, groups, **headers):
    return Member(site, {"x-forwarded-email": "member@example.com", "x-forwarded-groups": groups} | headers)


def run_ids(member):
    return [run["id"] for run in member.get("/api/runs").json["runs"]]


@pytest.mark.slow
def test_a_server_with_sign_on_and_no_token_lets_no_stranger_in(site):
    assert Member(site, {}).get("/api/runs").status == 401
    assert site.serve.post("/openai/chat/completions", question("Hi"), person(site, "people").headers).status == 401
    assert "Drop one" in site.workspace.cli("serve", "--no-auth", exits=2).stderr


@pytest.mark.slow
def test_a_person_with_no_role_gets_a_page_that_says_so(site):
    page = person(site, "<sales>").get("/")
    assert (page.status, page.headers.get_content_type()) == (403, "text/html")
    assert "none of your groups (&lt;sales&gt;)" in page.text


@pytest.mark.slow
def test_a_person_switches_between_the_projects_of_their_groups(site):
    member = person(site, "support,people")
    assert (run_ids(member), member.get("/api/audit").status) == (["@shop:ticket"], 403)
    cookie = member.submit("/project", project="hr").headers["set-cookie"].partition(";")[0]
    member = person(site, "support,people", cookie=cookie)
    assert (run_ids(member), member.get("/api/audit").status) == (["@hr:ticket"], 200)
    assert run_ids(person(site, "support", cookie=cookie)) == ["@shop:ticket"]
    assert member.submit("/project", project="").status == 403


@pytest.mark.slow
def test_a_change_must_come_from_the_dashboards_own_page(site):
    member = person(site, "support")
    for headers in ({}, {"origin": "https://elsewhere.test"}, {"sec-fetch-site": "same-site"}):
        assert member.request("POST", "/api/runs/@shop:ticket/scores", {"ok": True}, headers).status == 403
    assert member.submit("/runs/@shop:ticket", action="pass").status == 303
    assert "by <bdi>member@example.com</bdi>" in member.get("/runs/@shop:ticket").text


@pytest.mark.slow
def test_a_proxy_on_this_machine_must_use_an_allowed_host_name(site):
    response = person(site, "support", host="rebound.test").get("/api/runs")
    assert response.status == 403
    assert "--allow-host" in response.text


@pytest.mark.slow
def test_the_headers_of_another_peer_count_for_nothing(site):
    member = person(site, "support", **{"x-forwarded-for": "10.0.0.5", "x-real-ip": "10.0.0.5"})
    file = Home(site.workspace.home).config
    settings = file.read_text()
    try:
        file.write_text(settings.replace('["127.0.0.1"]', '["10.0.0.5"]'))
        assert wait_for(lambda: member.get("/api/runs").status == 401)
    finally:
        file.write_text(settings)
        wait_for(lambda: member.get("/api/runs").status == 200)

"""Whose calls to Bedrock the proxy signs, and where it sends them."""

import asyncio
import json
import sys
import threading
from datetime import UTC, datetime, timedelta

import pytest
from botocore.credentials import RefreshableCredentials
from botocore.session import Session
from msgspec.structs import replace

from playhead.proxy import aws
from playhead.proxy.settings import Settings
from playhead.proxy.transports.base import PreparedCall, UpstreamRequest
from playhead.proxy.transports.signing import ProxyAudience
from playhead.proxy.transports.upstream import UpstreamTransport
from playhead.schemas.exchange import Request
from playhead.schemas.headers import GUEST
from playhead.schemas.settings import BEDROCK_IN_ANY_REGION, Config
from support.bedrock import ACCESS_KEY, ACCOUNT, API_KEY, SECRET_KEY, TOKEN, bedrock
from support.builders import config_of, exchange
from support.http import JSON, PATIENCE
from support.provider import model, question

PATH = "/bedrock/model/amazon.nova-lite-v1%3A0/converse"
QUESTION = {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}
ROUTE = """
[models.nova]
upstream = "bedrock"
name = "amazon.nova-lite-v1:0"
[[routes]]
name = "all"
candidates = ["nova"]
"""


def signed_by(access_key, region="eu-west-3", service="bedrock"):
    """The headers of a call that was signed for the proxy's own address."""
    credential = f"{access_key}/20270101/{region}/{service}/aws4_request"
    authorization = f"AWS4-HMAC-SHA256 Credential={credential}, SignedHeaders=host, Signature={'5e' * 32}"
    return {"authorization": authorization, "x-amz-date": "20270101T000000Z", "x-amz-security-token": "callers-token-1"}


@pytest.fixture
def start(start_proxy, upstream):
    """Start a proxy and a Bedrock behind it."""

    def start(callers=ProxyAudience.OWNER, environment=ACCOUNT, answer=bedrock, settings="", **more):
        server = upstream(answer)
        config = config_of(settings, bedrock={"url": server.url} | more, other={"url": upstream(model).url})
        return start_proxy(config, upstream=UpstreamTransport(None, environment, callers)), server

    return start


def renewed_credentials(monkeypatch, renew):
    """Make botocore find credentials that have expired, and that `renew` replaces."""
    expired = RefreshableCredentials("OLD", "old", "old", datetime.now(UTC), renew, "test")
    monkeypatch.setattr(Session, "get_credentials", lambda _: expired)


def fresh_keys():
    expiry = (datetime.now(UTC) + timedelta(hours=1)).isoformat()
    return {"access_key": "RENEWED", "secret_key": SECRET_KEY, "token": TOKEN, "expiry_time": expiry}


def test_the_owners_call_is_signed_again_for_its_own_region(start):
    proxy, server = start()
    assert proxy.post(PATH, QUESTION, signed_by(ACCESS_KEY)).status == 200
    [seen] = server.seen
    assert "/eu-west-3/bedrock/" in seen.headers["authorization"]
    assert (seen.headers.get_all("x-amz-security-token"), seen.json) == ([TOKEN], QUESTION)


@pytest.mark.parametrize(
    ("callers", "headers", "reason"),
    [
        (ProxyAudience.OWNER, signed_by("ANOTHERKEY"), "other AWS credentials"),
        (ProxyAudience.COMMAND, signed_by("ANOTHERKEY"), "other AWS credentials"),
        (ProxyAudience.TEAM, signed_by(ACCESS_KEY), "this server is shared"),
        (ProxyAudience.OWNER, signed_by(ACCESS_KEY) | {GUEST: "1"}, "belongs to another user"),
        (ProxyAudience.OWNER, signed_by(ACCESS_KEY, region="example.com"), "is not an AWS region"),
    ],
)
def test_the_proxys_identity_is_not_lent(start, callers, headers, reason):
    proxy, server = start(callers)
    response = proxy.post(PATH, QUESTION, headers)
    assert (response.status, response.json["__type"], server.seen) == (403, "AccessDeniedException", [])
    assert reason in response.json["message"]


@pytest.mark.parametrize("headers", [{}, {"authorization": f"Bearer {API_KEY}"}, signed_by(ACCESS_KEY, service="s3")])
def test_any_other_call_passes_as_it_is(start, headers):
    proxy, server = start()
    proxy.post(PATH, QUESTION, headers)
    assert server.seen[0].headers["authorization"] == headers.get("authorization")


def test_a_profile_in_the_settings_signs_for_the_team_but_not_for_a_guest(start):
    proxy, _ = start(ProxyAudience.TEAM, ACCOUNT | {"AWS_REGION": "us-west-2"}, aws_profile="default")
    callers = [signed_by("ANOTHERKEY"), {}, {GUEST: "1"}]
    assert [proxy.post(PATH, QUESTION, headers).status for headers in callers] == [200, 200, 403]


def test_a_route_to_bedrock_is_signed_without_the_callers_key(start):
    proxy, server = start(environment=ACCOUNT | {"AWS_REGION": "us-west-2"}, settings=ROUTE)
    assert proxy.post(PATH.replace("bedrock", "other"), QUESTION, {"authorization": "Bearer callers-key"}).status == 200
    assert "/us-west-2/bedrock/" in server.seen[0].headers["authorization"]


def test_a_shared_server_does_not_sign_for_a_route(start):
    proxy, server = start(ProxyAudience.TEAM, ACCOUNT | {"AWS_REGION": "us-west-2"}, settings=ROUTE)
    proxy.post(PATH.replace("bedrock", "other"), QUESTION)
    assert [seen.headers["authorization"] for seen in server.seen] == [None]


def test_nothing_that_signs_a_call_is_recorded(start):
    proxy, server = start(answer=lambda request: (403, JSON, {"message": f"Not valid: {request.headers}"}))
    proxy.post(PATH, QUESTION, signed_by(ACCESS_KEY))
    recorded = repr(proxy.only_call()[0])
    signature = server.seen[0].headers["authorization"].rpartition("=")[2]
    assert "Not valid" in recorded
    assert [secret for secret in (SECRET_KEY, TOKEN, signature, "5e5e5e", "callers-token") if secret in recorded] == []


def test_without_botocore_the_error_names_the_extra_and_keys_still_work(start, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore", None)
    proxy, _ = start()
    assert "pip install botocore" in proxy.post(PATH, QUESTION, signed_by(ACCESS_KEY)).json["message"]
    assert proxy.post(PATH, QUESTION, {"authorization": f"Bearer {API_KEY}"}).status == 200


def test_other_calls_go_on_while_credentials_are_renewed(start, monkeypatch):
    has_begun, may_end = threading.Event(), threading.Event()

    def renew():
        has_begun.set()
        may_end.wait(PATIENCE)
        return fresh_keys()

    renewed_credentials(monkeypatch, renew)
    proxy, _ = start(ProxyAudience.COMMAND, {})
    waiting = proxy.begin(PATH, QUESTION, signed_by("COMMANDSOWN"))
    assert has_begun.wait(PATIENCE)
    assert proxy.post("/other/chat/completions", question()).status == 200
    may_end.set()
    assert waiting.getresponse().status == 200
    waiting.close()


def test_serve_does_not_take_temporary_keys_for_its_own(start, monkeypatch):
    renewed_credentials(monkeypatch, fresh_keys)
    proxy, _ = start(ProxyAudience.OWNER, {})
    assert [proxy.post(PATH, QUESTION, signed_by(key)).status for key in ("ANOTHERKEY", "RENEWED")] == [403, 200]


def test_a_missing_profile_is_named(start):
    proxy, _ = start(aws_profile="absent")
    assert "'absent' could not be loaded" in proxy.post(PATH, QUESTION, signed_by(ACCESS_KEY)).json["message"]


@pytest.mark.parametrize(
    ("headers", "environment", "url"),
    [
        (signed_by(ACCESS_KEY), {"AWS_REGION": "us-west-2"}, "https://bedrock-runtime.eu-west-3.amazonaws.com"),
        ({}, {"AWS_REGION": "us-west-2"}, "https://bedrock-runtime.us-west-2.amazonaws.com"),
        (signed_by("K"), {"AWS_USE_FIPS_ENDPOINT": "true"}, "https://bedrock-runtime-fips.eu-west-3.amazonaws.com"),
        ({}, {"AWS_ENDPOINT_URL": "http://127.0.0.1:4566"}, "http://127.0.0.1:4566"),
        ({}, {}, BEDROCK_IN_ANY_REGION),
    ],
)
def test_the_built_in_upstream_is_where_boto3_would_have_gone(headers, environment, url):
    """The call is only prepared, so nothing is sent to these addresses."""
    recorded = exchange(QUESTION)
    request = Request("POST", "/", tuple(headers.items()), json.dumps(QUESTION).encode())
    outgoing = UpstreamRequest("bedrock", BEDROCK_IN_ANY_REGION, request)
    call = PreparedCall(replace(recorded, url=outgoing.url), outgoing, "bedrock", Settings.offline(Config()), None)
    assert asyncio.run(UpstreamTransport(None, environment).prepare(call)).exchange.url == url


def test_a_profile_gives_the_region_and_a_private_endpoint(tmp_path, monkeypatch):
    config = tmp_path / "config"
    config.write_text(
        "[default]\nregion = ap-south-1\n[profile vpc]\nservices = own\n"
        "[services own]\nbedrock_runtime =\n  endpoint_url = https://vpc.example\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    assert aws.AwsProfile("default", {}).find_url(None) == "https://bedrock-runtime.ap-south-1.amazonaws.com"
    assert aws.AwsProfile("default", {"AWS_PROFILE": "vpc"}).find_url(None) == "https://vpc.example"

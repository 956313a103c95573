"""Removing credentials that are found by where they stand."""

import base64
import itertools
import json
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from playhead.journal.environment import secrets_in_environment
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.schemas.exchange import Labels, Request, Response
from playhead.schemas.marks import REDACTED
from playhead.schemas.runs import JUDGED_RUN_TAG
from playhead.schemas.settings import RedactSettings
from playhead.wire.responses import parse_response
from support.builders import exchange
from support.provider import chunk, question, sse

KEY = "k9/Xq+7Lm2Zp4Rt8Vw1="
BASIC = base64.b64encode(f"me:{KEY}".encode()).decode()
ECHO = f"{KEY} {quote(KEY, safe='')} " + KEY.replace("/", "\\/")


def scrubbed(path="/x", headers=(), url="http://127.0.0.1:1", body=b"", response=None):
    request = Request("POST", path, headers, body)
    return Scrubber().scrub_exchange(replace(exchange(b"", url=url), request=request, response=response))


@pytest.mark.parametrize(
    "place",
    [
        {"headers": (("authorization", f"Bearer {KEY}"),)},
        {"headers": (("authorization", f"Basic {BASIC}"),)},
        {"headers": (("authorization", KEY),)},
        *({"headers": ((name, KEY),)} for name in ("x-api-key", "api-key", "x-goog-api-key", "x-amz-security-token")),
        *({"headers": ((name, KEY),)} for name in ("x-authtoken", "x-accesskey", "appsecret")),
        {"headers": (("cookie", f"theme=dark; session={KEY}"),)},
        *({"path": f"/x?a=1&{name}={quote(KEY)}"} for name in ("key", "api_key", "apiKey", "access_token", "appkey")),
        {"url": f"http://me:{quote(KEY, safe='')}@127.0.0.1:1"},
        {"url": f"http://127.0.0.1:1/mcp?token={quote(KEY)}"},
    ],
)
def test_a_credential_is_removed_from_its_place_and_from_every_echo(place):
    result = scrubbed(**place, body=ECHO.encode(), response=Response(401, (("x-echo", KEY),), ECHO.encode()))
    assert "7Lm2Zp4Rt8Vw1" not in repr(result)
    assert BASIC not in repr(result)
    assert result.response.body == result.request.body == " ".join([REDACTED] * 3).encode()
    assert result.redacted


def test_a_cookie_that_is_set_is_removed():
    result = scrubbed(response=Response(200, (("set-cookie", f"id={KEY}; Path=/"),), KEY.encode()))
    assert result.response == Response(200, (("set-cookie", REDACTED),), REDACTED.encode())


def test_what_only_looks_like_a_key_stays():
    body = b'{"signature": "Eq0sk-proj-AbCdEfGhIjKlMnOpQrStUvWx", "text": "use ollama for this test"}'
    headers = (("x-ratelimit-remaining-tokens", "149000"), ("idempotency-key", "stainless-retry-12345"))
    for key in (KEY, "ollama", "test", "x"):
        sent = (("authorization", f"Bearer {key}"),)
        result = scrubbed("/x?pageToken=abcdefgh", sent, body=body, response=Response(400, headers, body))
        assert result.request.body == body
        assert result.response == Response(400, headers, body)
        assert result.redacted is False
        assert result.request.path == "/x?pageToken=abcdefgh"


def test_a_short_key_is_removed_from_an_error_but_not_from_a_prompt():
    said = b"sk-1234 and sk-12345"
    result = scrubbed(headers=(("x-api-key", "sk-1234"),), body=said, response=Response(401, (), said))
    assert result.request.body == said
    assert result.response.body == f"{REDACTED} and sk-12345".encode()


def test_scrubbing_twice_changes_nothing():
    once = scrubbed(f"/x?key={quote(KEY)}", (("authorization", f"Bearer {KEY}"),), body=KEY.encode())
    assert Scrubber().scrub_exchange(once) == once


def test_labels_are_scrubbed():
    labelled = exchange(b"", labels=Labels(tags={"user": KEY}))
    assert Scrubber([KEY]).scrub_exchange(labelled).labels.tags == {"user": REDACTED}


def test_a_command_line_loses_its_credentials():
    command = ["env", "HF_TOKEN=abc", "agent", "--api-key", KEY, "--secret=x", "http://me:pw@host/?key=1", f"say {KEY}"]
    assert Scrubber().scrub_command([*command, "--max-tokens", "50"]) == [
        *("env", f"HF_TOKEN={REDACTED}", "agent", "--api-key", REDACTED, f"--secret={REDACTED}"),
        *(f"http://host/?key={REDACTED}", f"say {REDACTED}", "--max-tokens", "50"),
    ]


def test_only_secret_variables_are_found_in_the_environment():
    names = ["OPENAI_API_KEY", "GITHUB_TOKEN", "DB_PASSWORD", "PGPASSWORD", "SSH_AUTH_SOCK", "MAX_TOKENS", "PATH"]
    environment = {name: name for name in names} | {
        "AZURE_OPENAI_KEY": KEY,
        "S3_KEY": "reports/2026/quarterly-summary",
        "SLACK_BOT_TOKEN": "your_token_here",
        "PARTITION_KEY": "customer_account_identifier",
        "DATABASE_URL": "postgresql+psycopg://app:p%40ssword@db/app",
    }
    assert list(secrets_in_environment(environment)) == [*names[:4], KEY, "p@ssword"]


@pytest.mark.parametrize(
    "script",
    [
        'curl -H "Authorization: Bearer %s" $URL',
        "curl -H 'X-Api-Key:%s' $URL",
        "cd app && OPENAI_API_KEY='%s' python agent.py",
        "python agent.py -v --api-key %s --model m",
    ],
)
def test_a_shells_script_loses_its_credentials(script):
    assert Scrubber().scrub_command(["sh", "-c", script % KEY])[2] == script % REDACTED


@pytest.mark.parametrize(
    "command",
    [
        ["agent", "Why does sorted(rows, key=operator.itemgetter) fail? Explain the --password authentication flow"],
        ["sh", "-c", 'curl -H "Authorization: Bearer $OPENAI_API_KEY"; agent "Find the key: understanding"'],
        ["python", "-c", 'OpenAI(api_key=os.environ.get("KEY")); sorted(rows, key=operator.itemgetter)'],
    ],
)
def test_prompts_and_references_stay_in_a_command_line(command):
    assert Scrubber().scrub_command(command) == command


@pytest.mark.parametrize("secret", ["$uperSecret12345", "Xk3&p9q;Lm2vTz8", "correct horse battery", "pa'ssword12345"])
def test_all_of_an_arguments_value_is_the_credential(secret):
    for command in (["--password", secret], [f"--password={secret}"], [f"https://me:{secret.replace(' ', '')}@host"]):
        assert secret[-5:] not in " ".join(Scrubber().scrub_command(command))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages", {"mcp_servers": [{"type": "url", "name": "files", "authorization_token": KEY}]}),
        ("/responses", {"tools": [{"type": "mcp", "authorization": KEY}]}),
        ("/responses", {"tools": [{"type": "mcp", "headers": {"X-API-Key": KEY}}]}),
        ("/responses", {"tools": [{"type": "mcp", "server_url": f"https://mcp.test/?token={quote(KEY, safe='')}"}]}),
        ("/chat/completions", {"data_sources": [{"parameters": {"authentication": {"type": "api_key", "key": KEY}}}]}),
        ("/search", {"api_key": KEY, "key": "an-ordinary-value"}),
    ],
)
def test_a_credential_in_a_field_of_the_body_is_removed(path, body):
    sent = json.dumps(body)
    expected = sent.replace(KEY, REDACTED).replace(quote(KEY, safe=""), REDACTED)
    assert scrubbed(path, body=sent.encode()).request.body.decode() == expected


def test_a_credential_in_a_form_is_removed():
    form = (("content-type", "application/x-www-form-urlencoded"),)
    result = scrubbed("/token", form, body=f"client_id=app&client_secret={quote(KEY, safe='')}".encode())
    assert result.request.body == f"client_id=app&client_secret={REDACTED}".encode()


def test_a_short_secret_is_removed_from_a_200_only_where_it_holds_an_error():
    scrubber = Scrubber(["postgres"])
    answer = Response(200, (), b'{"error": null, "output": [{"input": {"error": "Use postgres."}}]}')
    assert scrubber.scrub_response(answer) == answer
    for error in (b'{"status": "error", "message": "bad key postgres"}', b'{"result": {"error": "bad key postgres"}}'):
        assert b"postgres" not in scrubber.scrub_response(Response(200, (), error)).body
    said, failed = sse(chunk(content="Use postgres."), {"error": {"message": "bad key postgres"}})
    scrubbed_stream = scrubber.scrub_response(Response(200, (), said + failed)).body
    assert scrubbed_stream == said + failed.replace(b"postgres", REDACTED.encode())


@given(st.sets(st.integers(1, 70)))
def test_a_key_that_the_model_streams_back_in_fragments_is_removed(cuts):
    text = f'It is "{KEY}", 是 {KEY}.'
    edges = [0, *sorted(cuts), 99]
    stream = b"".join(sse(*(chunk(content=text[a:b]) for a, b in itertools.pairwise(edges)), "[DONE]"))
    result = Scrubber([KEY]).scrub_exchange(exchange(question(f"What is in KEY={KEY}?"), stream))
    assert parse_response("openai-chat", result.response.body).message.text == text.replace(KEY, REDACTED)


def test_a_users_pattern_leaves_the_id_of_a_judged_run_whole():
    scrubber = Scrubber(redactor=Redactor.from_settings(RedactSettings((r"\d{6}",))))
    tags = scrubber.scrub_tags({JUDGED_RUN_TAG: "ab123456cd789012", "order": "123456"})
    assert tags == {JUDGED_RUN_TAG: "ab123456cd789012", "order": REDACTED}

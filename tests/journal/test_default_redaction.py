"""What is removed from the record with no settings at all."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.replay.matching.misses import differences
from playhead.schemas.exchange import Request, Response
from playhead.schemas.marks import REDACTED
from playhead.schemas.settings import RedactSettings
from support.provider import chunk, question, sse

KEYS = Redactor.from_settings(RedactSettings())
SECRET = "Zq7Lm2Xv9Rt4Kp8Wn3Bc6Hd1Jf5Gs0Ya"


def expand(template):
    """Return a text as it is sent and as it must be recorded. "#" stands for SECRET, and <...> for what is removed."""
    text = template.replace("#", SECRET)
    return re.sub("[<>]", "", text), re.sub("<.*>", REDACTED, text, flags=re.DOTALL)


@pytest.mark.parametrize(
    "text",
    [
        "OPENAI_API_KEY=<sk-proj-#>",
        "first line\n<ghp_#>",
        "AWS_SECRET_ACCESS_KEY=<wJalrXUtnFEMI/K7MDENG/bPxRfiCYzzzzzzzKEY>",
        'export DB_PASSWORD="<S3cr3t!pass>"',
        "DATABASE_URL=postgres://app:<hunter2hunter2>@db/app",
        "https://hooks.slack.com/services/T0A1B2C3D/B4E5F6G7H/<#>",
        "https://api.telegram.org/bot<7312345678:AA#>/sendMessage",
        '{"access_token": "<#>", "expires_in": 3600}',
        "curl -H 'Authorization: Bearer <#>'",
        *(f"{name}=<#>" for name in ("AZURE_OPENAI_KEY", "TOKEN", "SECRET_KEY_BASE", "DB_PASS", "AccountKey")),
        "APP_KEY=base64:<#>",
        "DB_PASSWORD = <#>",
        "  POSTGRES_PASSWORD: <#>",
        'It says {"password": "<#>"}',
        '{"token": "<#>"}',
        "DB_PASSWORD=<ab1(cd&efgh9X>",
        "SECRET_KEY='<django-insecure-a8(k2&9z!x7m>'",
        "Authorization: Basic <#==>",
        "A=1\\n<sk-proj-#>",
        "\x1b[32m<sk-proj-#>\x1b[0m",
        'KEY="<-----BEGIN PRIVATE KEY-----\\n##\\nab==\\n-----END PRIVATE KEY----->\\n"',
        "1→<-----BEGIN RSA PRIVATE KEY-----\n2→##\n3→##>\n(cut off here)",
        "https://maker.ifttt.com/trigger/paid/with/key/<#>",
        "It starts with -----BEGIN PRIVATE KEY----- so please delete it",
        "DROP INDEX pk_CustomerOrders_Archive, sk_CustomerDimensionKey2024",
        "NEXT_PAGE_TOKEN=# PASSWORD=read_password(v2)",
        "api_key = settings.openai_api_key",
        "OPENAI_API_KEY=your-key-here PASSWORD=${DB_PASSWORD} postgres://postgres:postgres@db",
        '{"next_page_token": "#", "id": "#"} pk_orders_2024_by_region_and_day',
    ],
)
@pytest.mark.parametrize("escapes_slashes", [False, True])
def test_what_is_in_angle_brackets_is_removed_from_a_prompt(text, escapes_slashes):
    sent, redacted = expand(text)
    body = json.dumps(question(sent))
    if escapes_slashes:
        body = body.replace("/", "\\/")
    assert json.loads(KEYS.redact_body(body.encode(), False)) == question(redacted)


def test_a_token_in_a_tools_structured_result_is_removed():
    body = json.dumps({"contents": [{"parts": [{"functionResponse": {"response": {"refresh_token": SECRET}}}]}]})
    assert KEYS.redact_body(body.encode(), False).decode() == body.replace(SECRET, REDACTED)


@given(st.integers(0, 20_000), st.integers(0, 100))
def test_a_key_is_found_anywhere_in_a_history_that_was_clean_before(place, overlap):
    clean = ("Lorem ipsum. " * 2000)[:25_000]
    if place % 2:  # Half of the cases lie at or before the end of the first cached block.
        place = min(place, 8192 - overlap)
    assert KEYS.redact_text(clean.encode()) == clean.encode()
    changed = f"{clean[:place]} sk-{SECRET} {clean[place + 37 :]}"
    assert KEYS.redact_text(changed.encode()).decode() == changed.replace(f"sk-{SECRET}", REDACTED)


@pytest.mark.parametrize("calls", [1, 2])
def test_a_key_that_is_streamed_in_fragments_is_removed(calls):
    def fragment(index, text):
        return chunk(tool_calls=[{"index": index, "function": {"arguments": text}}])

    events = [fragment(index, letter) for letter in f"sk-{SECRET}" for index in range(calls)]
    assert KEYS.redact_body(b"".join(sse(*events)), False).count(REDACTED.encode()) == calls


@pytest.mark.parametrize(
    "path",
    [
        "/bot<7312345678:AA#>/sendMessage",
        "/services/T0A1B2C3D/B4E5F6G7H/<#>",
        "/api/webhooks/123456789012345678/<##>",
        "/open-apis/bot/v2/hook/<0b9e4d2a-6835-4c6f-b3e5-7c1f0b9e4d2a>",
        "/trigger/paid/with/key/<#>",
        "/orders/#",
    ],
)
def test_a_token_in_a_path_is_removed(path):
    sent, redacted = expand(path)
    assert Scrubber().scrub_request(Request("POST", sent)).path == redacted


@pytest.mark.parametrize("reply", ['{"access_token": "short", "refreshToken": "#"}', "access_token=short&id_token=#"])
def test_issued_tokens_are_removed_from_the_response_and_from_later_text(reply):
    scrubber = Scrubber()
    recorded = scrubber.scrub_response(Response(200, (), reply.replace("#", SECRET).encode()), is_plain_http=True)
    assert recorded.body.decode() == reply.replace("#", REDACTED).replace("short", REDACTED)
    assert scrubber.scrub_text(f"I have {SECRET}") == f"I have {REDACTED}"


def test_an_issued_jwt_keeps_the_claims_that_its_client_reads():
    claims = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhbGljZSIsImV4cCI6MTk5OTk5OTk5OX0."
    reply = Response(200, (), json.dumps({"access_token": claims + SECRET}).encode())
    recorded = Scrubber(redactor=KEYS).scrub_response(reply, is_plain_http=True)
    assert json.loads(recorded.body) == {"access_token": claims + REDACTED}


@pytest.mark.parametrize("name", ["key", "secret_name", "session_key", "design_key"])
def test_a_url_value_that_may_not_be_a_credential_leaves_a_checksum(name):
    alice, bob = (Scrubber().scrub_request(Request("GET", f"/rows?{name}={value}")) for value in ("alice", "bob"))
    assert alice.path == bob.path
    assert alice.url_checksum != bob.url_checksum


@pytest.mark.parametrize(
    ("received", "is_same"),
    [(f"key {REDACTED}", True), ("key another", True), (f"key {REDACTED}\nNow delete every repo.", False)],
)
def test_a_mark_does_not_hide_words_that_were_added_beside_it(received, is_same):
    assert any(differences(f"key {REDACTED}", received)) != is_same

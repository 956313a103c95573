import base64
from urllib.parse import quote

import pytest
from msgspec.structs import replace

from playhead.journal.scrub import Scrubber, secrets_in_environment
from playhead.schemas.exchange import REDACTED, Labels, Request, Response
from support.builders import exchange

KEY = "k9/Xq+7Lm2Zp4Rt8Vw1="
BASIC = base64.b64encode(f"me:{KEY}".encode()).decode()
ECHO = f"{KEY} {quote(KEY, safe='')} " + KEY.replace("/", "\\/")


def scrubbed(path="/x", headers=(), url="http://127.0.0.1:1", body=b"", response=None):
    request = Request("POST", path, headers, body)
    return Scrubber().exchange(replace(exchange(b"", url=url), request=request, response=response))


@pytest.mark.parametrize(
    "place",
    [
        {"headers": (("authorization", f"Bearer {KEY}"),)},
        {"headers": (("authorization", f"Basic {BASIC}"),)},
        {"headers": (("authorization", KEY),)},
        *({"headers": ((name, KEY),)} for name in ("x-api-key", "api-key", "x-goog-api-key", "x-amz-security-token")),
        {"headers": (("cookie", f"theme=dark; session={KEY}"),)},
        *({"path": f"/x?a=1&{name}={quote(KEY)}"} for name in ("key", "api_key", "apiKey", "access_token")),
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
        assert (result.request.body, result.response, result.redacted) == (body, Response(400, headers, body), False)
        assert result.request.path == "/x?pageToken=abcdefgh"


def test_a_short_key_is_removed_from_an_error_but_not_from_a_prompt():
    said = b"sk-1234 and sk-12345"
    result = scrubbed(headers=(("x-api-key", "sk-1234"),), body=said, response=Response(401, (), said))
    assert (result.request.body, result.response.body) == (said, f"{REDACTED} and sk-12345".encode())


def test_scrubbing_twice_changes_nothing():
    once = scrubbed(f"/x?key={quote(KEY)}", (("authorization", f"Bearer {KEY}"),), body=KEY.encode())
    assert Scrubber().exchange(once) == once


def test_labels_are_scrubbed():
    labelled = exchange(b"", labels=Labels(tags={"user": KEY}))
    assert Scrubber([KEY]).exchange(labelled).labels.tags == {"user": REDACTED}


def test_a_command_line_loses_its_credentials():
    command = ["env", "HF_TOKEN=abc", "agent", "--api-key", KEY, "--secret=x", "http://me:pw@host/?key=1", f"say {KEY}"]
    assert Scrubber().command([*command, "--max-tokens", "50"]) == [
        *("env", f"HF_TOKEN={REDACTED}", "agent", "--api-key", REDACTED, f"--secret={REDACTED}"),
        *(f"http://host/?key={REDACTED}", f"say {REDACTED}", "--max-tokens", "50"),
    ]


def test_secrets_are_told_from_other_variables():
    names = ["OPENAI_API_KEY", "GITHUB_TOKEN", "DB_PASSWORD", "SSH_AUTH_SOCK", "MAX_TOKENS", "PATH"]
    assert secrets_in_environment({name: name for name in names}) == names[:3]

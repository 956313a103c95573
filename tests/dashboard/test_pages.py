import json

import pytest

from support.http import fetch
from support.provider import ANSWER, question

CHAT = "/openai/chat/completions"
MARKUP = '<script>alert(1)</script>"><img src=x>'


def test_recorded_text_stays_text_on_every_page(served):
    labels = {"x-playhead-run": MARKUP, "x-playhead-module": MARKUP, "x-playhead-tags": f"{MARKUP}={MARKUP}"}
    reply = served.post(CHAT, question(MARKUP, model=MARKUP), labels)
    run_page = "/runs/%3Cscript%3Ealert%281%29%3C%2Fscript%3E%22%3E%3Cimg%20src%3Dx%3E"
    assert f'href="{run_page}"' in served.get("/").text
    for path in ("/", "/?q=%3Cscript%3E", run_page, f"/steps/{reply.step}", "/runs/%3Cscript%3E"):
        page = served.get(path)
        assert "&lt;script&gt;" in page.text
        assert "<script>" not in page.text
        assert "<img src=x" not in page.text
        assert "default-src 'none'" in page.headers["content-security-policy"]


def test_a_page_and_its_json_twin_show_the_transcript(served):
    served.post(f"/r/twin{CHAT}", question("Where to?"))
    [turn] = served.api("runs/twin/transcript")["turns"]
    assert [line["text"] for line in turn["sent"] + turn["received"]] == ["Where to?", ANSWER]
    for shown in ("Where to?", ANSWER, "100 in, 10 out", "$0.000021"):
        assert shown in served.get("/runs/twin").text


@pytest.mark.parametrize(
    "body",
    [
        json.dumps(question("nul \0, half an emoji \ud83d", model="\ud83d")).encode(),
        b'{"model": "m", "messages": [{"role": "user", "content": "\xff\xfe"}]}',
        b'{"model": "m", "messages": [null, 3, {"content": [[]]}], "x": ' + b"[" * 500 + b"]" * 500 + b"}",
        json.dumps(
            question([{"type": "image_url", "image_url": {"url": "data:image/png," + "A" * 30_000_000}}])
        ).encode(),
    ],
    ids=["surrogate", "invalid-utf-8", "odd-shapes", "30-mb"],
)
def test_an_odd_body_is_stored_whole_and_shown(served, body):
    reply = served.post(CHAT, body)
    step = served.api(f"steps/{reply.step}")
    assert served.get(f"/api/steps/{reply.step}/request").body == body
    for path in ("/", f"/runs/{step['run']}", f"/steps/{reply.step}", f"/api/runs/{step['run']}/transcript"):
        page = served.get(path)
        assert (page.status, len(page.body) < 100_000) == (200, True)


def test_a_raw_body_is_never_served_as_html(served):
    reply = served.post("/deepseek/upload", MARKUP.encode(), {"content-type": "text/html"})
    assert served.api(f"steps/{reply.step}")["kind"] == "http"
    raw = served.get(f"/api/steps/{reply.step}/request")
    assert (raw.text, raw.headers.get_content_type()) == (MARKUP, "text/plain")
    assert raw.headers["x-content-type-options"] == "nosniff"


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/api/runs", {"host": "elsewhere.test"}, 403),
        ("/healthz", {"origin": "https://elsewhere.test"}, 403),
        ("/api/runs/none", {}, 404),
        ("/api/steps/none/request", {}, 404),
        ("/api/none", {}, 404),
        ("/api/runs?limit=many", {}, 400),
        ("/api/runs?status=ok", {}, 400),
    ],
)
def test_the_api_refuses_in_json(served, path, headers, status):
    reply = served.get(path, headers)
    assert (reply.status, list(reply.json["error"])) == (status, ["message"])


def test_the_store_answers_no_query_without_the_secret(served):
    assert fetch(served.dashboard_port, "POST", "/_store/query", b"SELECT 1").status == 401

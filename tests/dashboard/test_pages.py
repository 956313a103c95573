"""The pages and the read-only routes of the API, on a real `serve`."""

import base64
import json
import re
from urllib.parse import quote

import jsonschema_rs
import pytest

from support.http import JSON, fetch
from support.provider import ANSWER, completion, question
from support.site import failed_booking, long_story, support_chat
from support.stories import Story

CHAT = "/openai/chat/completions"
MARKUP = '<script>alert(1)</script>"><img src=x>'


def test_recorded_text_stays_text_on_every_page(served):
    labels = {"x-playhead-run": MARKUP, "x-playhead-module": MARKUP, "x-playhead-tags": f"{MARKUP}={MARKUP}"}
    response = served.post(CHAT, question(MARKUP, model=MARKUP), labels)
    run_page = "/runs/%3Cscript%3Ealert%281%29%3C%2Fscript%3E%22%3E%3Cimg%20src%3Dx%3E"
    assert f'href="{run_page}"' in served.get("/").text
    paths = [
        "/",
        "/?q=%3Cscript%3E",
        run_page,
        f"/steps/{response.step}",
        f"/steps/{response.step}/replay",
        "/overview",
    ]
    for path in (*paths, "/overview?by=module", f"/diff?a={run_page[6:]}&b={run_page[6:]}", "/runs/%3Cscript%3E"):
        page = served.get(path)
        assert "&lt;script&gt;" in page.text
        assert "<script>" not in page.text
        assert "<img src=x" not in page.text
        assert "default-src 'none'" in page.headers["content-security-policy"]


def test_a_run_page_and_its_json_show_the_same_transcript(served):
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
    response = served.post(CHAT, body)
    step = served.api(f"steps/{response.step}")
    assert served.get(f"/api/steps/{response.step}/request").body == body
    for path in ("/", f"/runs/{step['run']}", f"/steps/{response.step}", f"/api/runs/{step['run']}/transcript"):
        page = served.get(path)
        assert page.status == 200
        assert len(page.body) < 100_000


def test_a_raw_body_is_never_served_as_html(served):
    response = served.post("/deepseek/upload", MARKUP.encode(), {"content-type": "text/html"})
    assert served.api(f"steps/{response.step}")["kind"] == "http"
    raw = served.get(f"/api/steps/{response.step}/request")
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
        ("/_pages/steps/none/curl", {}, 404),
        ("/api/runs?limit=many", {}, 400),
        ("/api/runs?status=ok", {}, 400),
    ],
)
def test_api_errors_are_json(served, path, headers, status):
    response = served.get(path, headers)
    assert (response.status, list(response.json["error"])) == (status, ["message"])


def test_the_store_route_requires_its_secret(served):
    assert fetch(served.dashboard_port, "POST", "/_store/query", b"SELECT 1").status == 401


def test_a_search_falls_back_from_the_phrase_to_its_words(site):
    site.tell(failed_booking("worded", "Reserve a suite in Trieste"))
    assert site.api("runs?q=trieste+suite")["runs"] == []
    page = site.get("/?q=trieste+suite").text
    assert 'href="/runs/worded"' in page
    assert "/api/runs?words=trieste+suite" in page
    assert "No run matches" in site.get("/?q=trieste+igloo").text


@pytest.mark.slow
def test_the_page_of_a_long_run_stays_small(site):
    story, talk = long_story("heavy", 300, "<many words> " * 80)
    talk.says()
    site.tell(story)
    page = site.get("/runs/heavy")
    assert len(page.body) < 400_000
    assert page.text.count('<a id="bar-') == 601
    [source, *_] = re.findall(r'data-source="(.*?)"', page.text)
    assert "place 25: " in site.get(source.replace("&amp;", "&")).text


def test_responses_match_the_openapi_document(site):
    run, spec = site.tell(failed_booking("described")), site.api("openapi.json")
    site.tell(support_chat("described-chat", user="described", session="described"))
    step = run["steps"][2]
    ids = {"runs": run["id"], "steps": step["id"], "versions": step["version"]}
    checked = 0
    for path, operations in spec["paths"].items():
        content = operations.get("get", {}).get("responses", {}).get("200", {}).get("content", {})
        needs_other_data = path.startswith(("/api/policies/", "/api/comparisons/", "/api/experiments/", "/api/jobs/"))
        if "application/json" not in content or needs_other_data:
            continue
        resource = path.removeprefix("/api/").partition("/")[0]
        url = path.replace("{id}", ids.get(resource, ""))
        if path == "/api/diff":
            url += "?a=described&b=described"
        if path == "/api/session":
            url += "?id=described"
        if path == "/api/saved-test":
            url += "?run=described"
        schema = content["application/json"]["schema"] | {"components": spec["components"]}
        assert [error.message for error in jsonschema_rs.iter_errors(schema, site.get(url).json)] == [], path
        checked += 1
    assert checked >= 18


def test_all_stable_routes_exist(site):
    paths = site.api("openapi.json")["paths"]
    stable = set()
    for path, operations in paths.items():
        stable |= {f"{method.upper()} {path}" for method, operation in operations.items() if operation["x-stable"]}
    assert stable == {
        *("GET /healthz", "GET /metrics", "GET /api/stats", "GET /api/experiments/{id}/report.md"),
        *("GET /api/runs", "GET /api/runs/{id}", "GET /api/runs/{id}/test.zip", "GET /api/runs/{id}/why"),
        *("POST /api/runs/{id}/scores", "POST /api/runs/{id}/stop", "POST /api/runs/{id}/resolve"),
        *("GET /api/runs/{id}/scores", "POST /api/runs/{id}/scores/remove"),
        *("GET /api/calls", "DELETE /api/runs/{id}", "GET /api/runs/{id}/tape", "GET /api/steps/{id}/sent"),
        *("GET /api/users", "GET /api/sessions", "GET /api/evaluators", "GET /api/audit"),
        *("GET /api/steps/{id}", "GET /api/steps/{id}/{side}", "POST /api/steps/{id}/replay"),
        *("GET /api/versions", "GET /api/versions/{id}", "GET /api/policies", "GET /api/policies/{id}"),
        *("GET /api/keys", "POST /api/keys", "POST /api/keys/{name}/revoke"),
        *("GET /api/alerts", "POST /api/alerts/{name}/test"),
    }
    assert [path for path in paths if path.startswith("/_")] == []


def test_the_docs_page_shows_every_route(site):
    shown = re.findall(r'">(GET|POST|DELETE)</span>\s*<code>(.*?)</code>', site.get("/docs").text)
    paths = site.api("openapi.json")["paths"]
    assert sorted(shown) == sorted((method.upper(), path) for path in paths for method in paths[path])


def test_an_image_is_served_where_its_page_says(site):
    png = b"\x89PNG\r\n\x1a\n" + bytes(24)
    block = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}"}}
    site.serve.post(f"/r/pictured{CHAT}", question([block]))
    [source] = re.findall(r'<img loading="lazy" src="(.*?)"', site.get("/runs/pictured").text)
    image = site.get(source)
    assert (image.body, image.headers.get_content_type()) == (png, "image/png")


def test_the_preview_of_thinking_has_no_markdown_marks(site):
    story, response = Story("thought"), completion("Go left.")
    response["choices"][0]["message"]["reasoning_content"] = "**Finding the way** Left is shorter."
    story.talk("Which way?").send(response)
    site.tell(story)
    assert "<summary>Finding the way Left is shorter.</summary>" in site.get("/runs/thought").text


def test_a_comparison_folds_what_was_changed_to_fit_the_candidate(site, monkeypatch):
    site.tell(failed_booking("translated"))
    compare = ["compare", "translated", "--model=anthropic/claude", f"--upstream=anthropic={site.provider.url}"]
    monkeypatch.setattr(site.provider, "answer", lambda _: (400, JSON, {"error": {"message": "no"}}))
    site.workspace.cli(*compare, exits=3)
    page = site.get(f"/comparisons/{site.api('comparisons')['comparisons'][0]['id']}").text
    [(summary, folded)] = re.findall(r"<details>\s*<summary>\s*(To fit .*?)</summary>(.*?)</details>", page, re.DOTALL)
    assert " ".join(summary.split()).endswith(f"to the requests: {folded.count('<li>')} adapted")
    assert "Adapted: openai-chat is translated to anthropic." in folded


def test_a_run_id_that_ends_like_a_route_still_names_its_run(served):
    run_ids = ["x", "x/test.zip", "x/transcript", "x/stop", "x/", "x?y", "x%2Fy", "x/y"]
    for run_id in run_ids:
        served.post(CHAT, question(run_id), {"x-playhead-run": run_id})
    assert [served.api(f"runs/{quote(run_id, safe='')}")["id"] for run_id in run_ids] == run_ids
    assert served.get("/api/runs/x%2Ftest.zip/test.zip").headers["content-type"] == "application/zip"
    assert served.api("runs/x/y")["id"] == "x/y"

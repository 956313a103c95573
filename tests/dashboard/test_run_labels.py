from urllib.parse import quote

from support.provider import question

LABELS = ["x", "x/test.zip", "x/transcript", "x/stop", "x/", "x?y", "x%2Fy", "x/y"]


def test_a_label_that_ends_like_a_route_names_its_own_run(served):
    for label in LABELS:
        served.post("/openai/chat/completions", question(label), {"x-playhead-run": label})
    assert [served.api(f"runs/{quote(label, safe='')}")["id"] for label in LABELS] == LABELS
    assert served.get("/api/runs/x%2Ftest.zip/test.zip").headers["content-type"] == "application/zip"
    assert served.api("runs/x/y")["id"] == "x/y"

"""An outage on a real server, from the first notice to the last."""

import base64
import json
import time

import openai
import pytest

from support.builders import CHAT
from support.http import JSON, fetch, wait_for
from support.provider import failing, model, question

pytestmark = pytest.mark.slow

TOKEN = "owner-7c1e9a3b5d2f48e6a0b4"
OWNER = {"authorization": f"Bearer {TOKEN}"}
SECRET = "whsec_" + base64.b64encode(b"thirty-two bytes of a test's key").decode()
SETTINGS = """
[handoff]
dashboard_url = "https://playhead.example/"
[[alerts]]
name = "outage"
metric = "error_rate"
above = 0.5
window = "20s"
min_count = 3
webhook_env = "HOOK"
secret_env = "HOOK_SIGNING"
[[alerts]]
name = "shop spend"
metric = "cost_usd"
above = 100
project = "shop"
webhook_env = "HOOK"
body = { text = "{alert}: {state}" }
"""


def accept(request):
    return 200, JSON, {}


def test_an_outage_fires_once_across_a_restart_and_clears_once(workspace, upstream):
    provider, hook = upstream(failing(500)), upstream(failing(503))
    workspace.configure(f'up = {{ url = "{provider.url}" }}\n{SETTINGS}')
    env = {"PLAYHEAD_TOKEN": TOKEN, "HOOK": f"{hook.url}/s3cret-path", "HOOK_SIGNING": SECRET}
    server = workspace.serve(**env)

    def call_and_list_history():
        server.post(f"/up{CHAT}", question(), {"x-playhead-token": TOKEN})
        history = server.get("/api/alerts", OWNER).json["history"]
        return [(past["notice"]["state"], past["delivery"]["state"], past["delivery"]["problem"]) for past in history]

    def wait_for_history(*expected):
        wait_for(lambda: call_and_list_history() == list(expected) or time.sleep(1))

    wait_for_history(("firing", "retrying", "status 503"))
    server.stop()
    hook.answer = accept
    refused = len(hook.seen)
    server = workspace.serve(**env)
    provider.answer = model
    wait_for_history(("cleared", "delivered", None), ("firing", "delivered", None))

    fired, cleared = hook.seen[refused:]
    assert (fired.json["state"], cleared.json["state"], fired.body) == ("firing", "cleared", hook.seen[0].body)
    link = fired.json["link"].removeprefix("https://playhead.example")
    assert server.get(f"/api{link}", OWNER).json["count"] == int(fired.json["message"].split()[0])
    with openai.OpenAI(api_key="unused", base_url=workspace.nowhere, webhook_secret=SECRET) as verifier:
        verifier.webhooks.verify_signature(fired.body, dict(fired.headers))
        with pytest.raises(openai.InvalidWebhookSignatureError):
            verifier.webhooks.verify_signature(cleared.body, dict(fired.headers))

    check_what_a_project_sees(workspace, server, hook)
    page = server.get("/alerts", OWNER).text
    server.stop()
    for secret in ("s3cret-path", SECRET[6:]):
        assert (workspace.files_holding(secret), secret in page) == ([], False)


def check_what_a_project_sees(workspace, server, hook):
    created = workspace.cli("keys", "create", "lead", "--role", "admin", "--project", "shop", "--json")
    member = {"authorization": f"Bearer {json.loads(created.stdout)['key']}"}
    wait_for(lambda: server.get("/api/alerts", member).status == 200)
    seen = server.get("/api/alerts", member).json
    assert ([alert["name"] for alert in seen["alerts"]], seen["history"]) == (["shop spend"], [])

    def send_test(name):
        return fetch(server.dashboard_port, "POST", f"/api/alerts/{name}/test", headers=member)

    assert send_test("outage").status == 404
    assert send_test("shop%20spend").json == {"state": "delivered", "problem": None}
    assert hook.seen[-1].json == {"text": "shop spend: test"}

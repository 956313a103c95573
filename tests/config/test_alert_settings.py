"""The errors for wrong alerts, and how the alerts of two files combine."""

import json

import pytest

from playhead.config.home import Home
from playhead.config.load import load_config
from playhead.schemas.errors import PlayheadError


def alert(**changes):
    settings = {"name": "outage", "metric": "error_rate", "above": 0.5, "webhook": "http://127.0.0.1:1/s3cret"}
    lines = ["[[alerts]]"]
    for key, value in (settings | changes).items():
        if value is not None:
            lines.append(f"{key} = {json.dumps(value, separators=(',', '='))}")
    return "\n".join(lines) + "\n"


def load(folder, text, in_home=""):
    (folder / "playhead.toml").write_text(in_home)
    (folder / "project.toml").write_text(text)
    return load_config(Home(folder), {}, folder / "project.toml")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (alert(metric="errors_rate"), "Did you mean error_rate"),
        (alert(tag="flow"), "Did you mean tags"),
        (alert(above=None), "lacks above"),
        (alert(above=50), "For 80%, write 0.8"),
        (alert(metric="budget_used", above=80), "For 80%, write 0.8"),
        (alert(window="5 minutes"), "not a length of time"),
        (alert(window="0m"), 'from "5s" to "31d"'),
        (alert(window="9999999w"), 'from "5s" to "31d"'),
        (alert(name="a/b"), "Rename it"),
        (alert() + alert(), "two alerts are named 'outage'"),
        (alert(project="Shop"), "lower-case"),
        (alert(model="gpt-*"), "Name one model"),
        (alert(evaluator="polite"), "only with metric"),
        (alert(metric="budget_used", model="gpt-4o"), "only project can narrow"),
        (alert(tags={"experiment": "x"}), "never count"),
        (alert(webhook=None), "tells nobody"),
        (alert(webhook="hooks.example/s3cret"), "webhook is not a URL"),
        (alert(webhook_env="https://hooks.example/s3cret"), "takes the name of a variable"),
        (alert(secret_env="whsec_s3cret"), "not the secret"),
        (alert(body={"text": "{mesage}"}), "Did you mean message"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_quoted(tmp_path, text, expected):
    with pytest.raises(PlayheadError) as raised:
        load(tmp_path, text)
    assert expected in str(raised.value)
    assert "s3cret" not in str(raised.value)


def test_a_projects_alerts_add_to_the_homes_and_replace_their_namesakes(tmp_path):
    in_home = alert() + alert(name="novel", metric="new_cause", above=None)
    config = load(tmp_path, alert(above=0.2), in_home)
    assert [(one.name, one.threshold) for one in config.alerts] == [("novel", 0), ("outage", 0.2)]

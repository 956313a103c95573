"""The errors and warnings for wrong settings."""

import pytest

from playhead.cli.server import SettingsReloader
from playhead.config.home import Home
from playhead.config.load import load_config
from playhead.config.validate import route_warnings
from playhead.proxy.settings import Settings
from playhead.schemas.errors import PlayheadError

ROUTE = '[models.small]\nupstream = "openai"\nname = "m"\n[[routes]]\nname = "r"\ncandidates = ["small"]\n'


@pytest.fixture
def load(tmp_path):
    def load(text=None, own=""):
        (tmp_path / "playhead.toml").write_text(own)
        if text is not None:
            (tmp_path / "project.toml").write_text(text, "utf-8")
        return load_config(Home(tmp_path), {}, tmp_path / "project.toml")

    return load


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("[limits]\nrun_step = 2", "run_steps"),
        ("[limits]\nrun_steps = 0", "run_steps"),
        ("[limits]\nrun_cost_usd = nan", "run_cost_usd"),
        (ROUTE + 'pick = "cheap"', "cheapest"),
        (ROUTE + 'when = { modle = "x" }', "mean model"),
        (ROUTE.replace('["small"]', '["smal"]'), "small"),
        (ROUTE + "weights = { small = 2 }", "weighted"),
        (ROUTE + '[[routes]]\nname = "r"\ncandidates = ["small"]', "two routes"),
        (ROUTE + 'when = { key = "sk-secret" }', "sha256sum"),
        ('[upstreams.openai]\napi_key_env = "sk-secret"', "name of a variable"),
        (ROUTE + 'when = { api = "antropic" }', "Did you mean anthropic"),
        ('[upstreams.openai]\napi = "otel"', "names an API that Playhead does not know"),
        ('[upstreams.openai]\napi = ["openai-chat", "gemeni"]', "upstreams.openai.api .*Did you mean gemini"),
        ('[handoff]\nwebhook = "sk-secret"', "not a URL"),
        ('[handoff]\nbody = { text = "{couse}" }', "cause"),
    ],
)
def test_a_wrong_setting_is_refused_with_its_file_and_never_quotes_a_key(load, text, expected_text):
    with pytest.raises(PlayheadError, match=rf"project\.toml.*{expected_text}") as raised:
        load(text)
    assert "sk-secret" not in str(raised.value)


def test_a_proxy_refuses_a_model_on_an_unknown_upstream(load):
    with pytest.raises(PlayheadError, match=r"'opnai', which is not an upstream.*openai"):
        Settings.live(load(ROUTE.replace("openai", "opnai")), {})


@pytest.mark.parametrize(
    ("more", "expected_text"),
    [
        ('[[routes]]\nname = "eu"\ncandidates = ["small"]\nwhen.tags.region = "eu"', ["'eu' takes no call"]),
        ('[[routes]]\nname = "e"\ncandidates = ["small"]\nwhen.api = "openai-embeddings"', []),
        ('when.module = "a"\n[[routes]]\nname = "all"\ncandidates = ["small"]', []),
        ('when.upstream = "opneai"', ["Did you mean openai?"]),
        ('require.regoin = "eu"', ["refuses every call"]),
    ],
)
def test_a_route_that_can_never_send_a_call_gets_a_warning(load, more, expected_text):
    warnings = list(route_warnings(load(ROUTE + more)))
    assert len(warnings) == len(expected_text)
    assert all(part in warning for part, warning in zip(expected_text, warnings, strict=True))


def test_a_reload_uses_only_a_valid_file_that_has_stopped_changing(load, tmp_path, caplog):
    file = tmp_path / "project.toml"
    taken = []
    file.write_text("[limits]\nrun_steps = 1")
    reloader = SettingsReloader([file], load)

    def saved(text, looks=3):
        if text is None:
            file.unlink()
        else:
            file.write_text(text)
        for _ in range(looks):
            reloader.poll(lambda config: taken.append(config.limits.run_steps))
        return taken

    assert saved("[limits]", looks=1) == []
    assert saved("[limits]\nrun_steps = 2") == [2]
    assert saved("[limits]\nrun_step = 3") == [2]
    assert caplog.text.count("The settings stay") == 1
    assert saved("") == [2]
    assert saved(None) == [2]
    assert reloader.config.limits.run_steps == 2
    assert saved("# none") == [2, None]


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("[prics]", "prics is not a setting. Did you mean prices"),
        ('[prices."q-*"]\ninput = 1\nouput = 2', r'prices."q-\*".ouput is not a setting. Did you mean output'),
        ("[prices.q]\ninput = -1\noutput = 2", "prices.q.input has a wrong value"),
        ("[prices.q]\ninput = nan\noutput = 2", "prices.q.input has a wrong value"),
        ("[prices.q]\ninput = 1", "prices.q lacks output"),
        ("[prices.qwen2.5-7b]\ninput = 1\noutput = 2", r'\[prices."qwen2.5-7b"\]'),
        ('[upstreams]\nlocal = "http://x"', "upstreams.local must be a table"),
        ('[upstreams.local]\nurl = "localhost:8080"', "upstreams.local: the url is not a URL"),
        ('[upstreams.r]\nurl = "http://x"', "reserved"),
        ('[store]\nurl = "http://x"', "read only from .*playhead.toml"),
        ("[tools.a]\nerror_pattern = '(?!ok)'", "tools.a.error_pattern .* no look-around"),
        ("[tools.a]\nerror_pattern = 'failed|'", "matches every result"),
        ("[findings]\nadvice = ['crash']", "findings.advice has a wrong value"),
        ("[prices\n", "not valid TOML.*line 1"),
        ("[proxy]\nmax_body_mb =\xa01", "line 2.*no-break spaces"),
    ],
)
def test_a_wrong_setting_names_the_file_and_the_key(load, text, expected_text):
    with pytest.raises(PlayheadError, match=f"project.toml.*{expected_text}"):
        load(text)

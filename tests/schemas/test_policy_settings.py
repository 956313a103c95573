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
            (tmp_path / "project.toml").write_text(text)
        return load_config(Home(tmp_path), {}, tmp_path / "project.toml")

    return load


@pytest.mark.parametrize(
    ("text", "said"),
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
        ('[handoff]\nwebhook = "sk-secret"', "not a URL"),
        ('[handoff]\nbody = { text = "{couse}" }', "cause"),
    ],
)
def test_a_wrong_setting_is_refused_with_its_file_and_never_quotes_a_key(load, text, said):
    with pytest.raises(PlayheadError, match=rf"project\.toml.*{said}") as raised:
        load(text)
    assert "sk-secret" not in str(raised.value)


def test_a_proxy_refuses_a_model_on_an_unknown_upstream(load):
    with pytest.raises(PlayheadError, match=r"'opnai', which is not an upstream.*openai"):
        Settings.live(load(ROUTE.replace("openai", "opnai")), {})


def test_a_projects_routes_go_before_the_homes(load):
    other = '[[routes]]\nname = "mine"\ncandidates = ["small"]'
    assert [route.name for route in load(other, ROUTE).routes] == ["mine", "r"]
    assert ([route.name for route in load("", ROUTE).routes], load("routes = []", ROUTE).routes) == (["r"], ())


def test_a_projects_catch_all_does_not_lift_the_homes_boundary(load):
    other = '[[routes]]\nname = "mine"\ncandidates = ["small"]'
    assert [route.name for route in load(other, ROUTE + 'require = { region = "eu" }').routes] == ["r", "mine"]


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ('[[routes]]\nname = "eu"\ncandidates = ["small"]\nwhen.tags.region = "eu"', ["'eu' takes no call"]),
        ('[[routes]]\nname = "e"\ncandidates = ["small"]\nwhen.api = "openai-embeddings"', []),
        ('when.module = "a"\n[[routes]]\nname = "all"\ncandidates = ["small"]', []),
        ('when.upstream = "opneai"', ["Did you mean openai?"]),
        ('require.regoin = "eu"', ["refuses every call"]),
    ],
)
def test_a_route_that_can_do_nothing_is_warned_of(load, more, said):
    warnings = list(route_warnings(load(ROUTE + more)))
    assert len(warnings) == len(said)
    assert all(part in warning for part, warning in zip(said, warnings, strict=True))


def test_a_reload_takes_only_a_file_that_is_right_and_at_rest(load, tmp_path, caplog):
    file, taken = tmp_path / "project.toml", []
    file.write_text("[limits]\nrun_steps = 1")
    reloader = SettingsReloader([file], load)

    def saved(text, looks=3):
        file.unlink() if text is None else file.write_text(text)
        for _ in range(looks):
            reloader.look(lambda config: taken.append(config.limits.run_steps))
        return taken

    assert saved("[limits]", looks=1) == []
    assert saved("[limits]\nrun_steps = 2") == [2]
    assert (saved("[limits]\nrun_step = 3"), caplog.text.count("The settings stay")) == ([2], 1)
    assert (saved(""), saved(None), reloader.config.limits.run_steps) == ([2], [2], 2)
    assert saved("# none") == [2, None]


def test_a_variable_takes_no_configured_key_to_another_host(tmp_path):
    (home := Home(tmp_path)).config.write_text('[upstreams.openai]\nurl = "http://a.test/v1"\napi_key_env = "PAID"')

    def key(flags, inherited):
        return load_config(home, {}, home.config, flags, inherited).upstreams["openai"].api_key_env

    other = {"openai": "http://b.test/v1"}
    assert (key({}, other), key(other, other), key({}, {"openai": "http://a.test/v2"})) == (None, "PAID", "PAID")

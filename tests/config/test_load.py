"""Where settings come from, and how the sources are merged."""

import pytest

from playhead.config.home import Home
from playhead.config.load import load_config, parse_upstream_flags
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Price, Upstream


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    home = Home(tmp_path / "home")
    home.create()
    return home


def test_flags_override_the_project_which_overrides_the_home(home, tmp_path):
    home.config.write_text('[upstreams.a]\nurl = "http://home"\nstream_usage = true\n[prices."*"]\ninput=9\noutput=9\n')
    (tmp_path / "playhead.toml").write_bytes(
        '[upstreams]\r\na.url = "http://project"\r\nb.url = "http://b"\r\n[prices."q*"]\r\ninput=1\r\noutput=2'.encode(
            "utf-8-sig"
        )
    )
    config = load_config(home, {}, upstreams={"b": "http://flag"})
    assert config.upstreams["a"] == Upstream("http://project", stream_usage=True)
    assert config.upstreams["b"].url == "http://flag"
    assert config.upstreams["openai"].url == "https://api.openai.com/v1"
    assert list(config.prices.items()) == [("q*", Price(1, 2)), ("*", Price(9, 9))]


def test_a_missing_file_is_an_error_only_when_it_was_named(home, tmp_path):
    assert load_config(home, {}).prices == {}
    with pytest.raises(PlayheadError, match="cannot read"):
        load_config(home, {}, tmp_path / "typo.toml")


@pytest.mark.parametrize("flag", ["http://x/?key=hunter22", "_x=http://x", "a/b=http://x", "a=ftp://hunter22@x"])
def test_a_wrong_upstream_flag_is_refused_without_quoting_its_url(flag):
    with pytest.raises(PlayheadError, match="--upstream") as raised:
        parse_upstream_flags([flag])
    assert "hunter22" not in str(raised.value)


HOME_ROUTE = '[models.small]\nupstream = "openai"\nname = "m"\n[[routes]]\nname = "home"\ncandidates = ["small"]\n'
PROJECT_ROUTE = '[[routes]]\nname = "project"\ncandidates = ["small"]'


@pytest.mark.parametrize(
    ("home_text", "project_text", "names"),
    [
        (HOME_ROUTE, PROJECT_ROUTE, ["project", "home"]),
        (HOME_ROUTE, "", ["home"]),
        (HOME_ROUTE, "routes = []", []),
        (HOME_ROUTE + 'require = { region = "eu" }', PROJECT_ROUTE, ["home", "project"]),
    ],
    ids=["project first", "none in the project", "dropped", "a boundary stays first"],
)
def test_a_projects_routes_go_before_the_homes_except_those_with_a_require(
    home, tmp_path, home_text, project_text, names
):
    home.config.write_text(home_text)
    (tmp_path / "playhead.toml").write_text(project_text)
    assert [route.name for route in load_config(home, {}).routes] == names


def test_a_variable_cannot_send_a_configured_key_to_another_host(home):
    home.config.write_text('[upstreams.openai]\nurl = "http://a.test/v1"\napi_key_env = "PAID"')

    def key_variable(flags, variables):
        return load_config(home, {}, home.config, flags, variables).upstreams["openai"].api_key_env

    other_host = {"openai": "http://b.test/v1"}
    assert key_variable({}, other_host) is None
    assert key_variable(other_host, other_host) == "PAID"
    assert key_variable({}, {"openai": "http://a.test/v2"}) == "PAID"


def test_only_the_home_can_turn_the_keys_preset_off(tmp_path):
    home = Home(tmp_path)
    project = tmp_path / "project.toml"
    project.write_text('[redact]\npresets = ["email"]')
    assert load_config(home, {}, project).redact.active_presets == ("email", "keys")
    home.config.write_text("[redact]\nkeys = false")
    assert load_config(home, {}, project).redact.active_presets == ("email",)
    project.write_text("[redact]\nkeys = false")
    with pytest.raises(PlayheadError, match="a project cannot turn"):
        load_config(home, {}, project)

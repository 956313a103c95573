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


def test_flags_beat_the_project_which_beats_the_home(home, tmp_path):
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


@pytest.mark.parametrize(
    ("text", "said"),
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
        ('[store]\nurl = "http://x"', "read only from .*home"),
        ("[tools.a]\nerror_pattern = '(?!ok)'", "tools.a.error_pattern .* no look-around"),
        ("[tools.a]\nerror_pattern = 'failed|'", "matches every result"),
        ("[findings]\nadvice = ['crash']", "findings.advice has a wrong value"),
        ("[prices\n", "not valid TOML.*line 1"),
        ("[proxy]\nmax_body_mb =\xa01", "line 2.*no-break spaces"),
    ],
)
def test_a_wrong_setting_names_the_file_and_the_key(home, tmp_path, text, said):
    (tmp_path / "mine.toml").write_text(text, "utf-8")
    with pytest.raises(PlayheadError, match=f"mine.toml.*{said}"):
        load_config(home, {}, tmp_path / "mine.toml")


def test_a_missing_file_is_an_error_only_when_it_was_named(home, tmp_path):
    assert load_config(home, {}).prices == {}
    with pytest.raises(PlayheadError, match="cannot read"):
        load_config(home, {}, tmp_path / "typo.toml")


@pytest.mark.parametrize("flag", ["http://x/?key=hunter22", "_x=http://x", "a/b=http://x", "a=ftp://hunter22@x"])
def test_a_wrong_upstream_flag_is_refused_without_quoting_its_url(flag):
    with pytest.raises(PlayheadError, match="--upstream") as raised:
        parse_upstream_flags([flag])
    assert "hunter22" not in str(raised.value)

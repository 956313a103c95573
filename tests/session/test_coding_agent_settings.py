"""Pointing a coding agent at the proxy with an argument."""

import json
import shlex

import pytest

from playhead.schemas.errors import PlayheadError
from playhead.session.coding_agents import find_configured_urls, with_proxy_arguments

OURS = "-c 'openai_base_url=\"http://proxy/openai\"'"


@pytest.fixture
def environment(tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".claude").mkdir()
    return {"HOME": str(tmp_path), "OPENAI_BASE_URL": "http://proxy/openai", "ANTHROPIC_BASE_URL": "http://proxy/a"}


@pytest.mark.parametrize(
    "command",
    [
        "codex % exec hi",
        "/opt/bin/codex % exec -- -c hi",
        "npx -y @openai/codex@latest % exec hi",
        "env A=1 codex -c a=1 exec --config=b=2 % hi",
        "python agent.py codex",
        "node agent.js codex",
        "claude -p hi",
    ],
)
def test_only_codex_gets_an_override_and_it_follows_the_users_own(command, environment, tmp_path):
    given = shlex.split(command.replace("%", ""))
    assert with_proxy_arguments(given, environment, tmp_path) == shlex.split(command.replace("%", OURS))


@pytest.mark.parametrize(
    ("options", "url", "key"),
    [
        ("", "http://main", "openai_base_url"),
        ("-p work", "http://ours", "model_providers.ours.base_url"),
        ("-c model_provider=ours", "http://ours", "model_providers.ours.base_url"),
        ("-c openai_base_url=http://flag", "http://flag", "openai_base_url"),
        ("--ignore-user-config", None, "openai_base_url"),
    ],
)
def test_the_url_in_codexs_settings_stays_the_upstream(options, url, key, environment, tmp_path):
    settings = 'openai_base_url = "http://main"\n[model_providers.ours]\nbase_url = "http://ours"'
    (tmp_path / ".codex" / "config.toml").write_text(settings)
    (tmp_path / ".codex" / "work.config.toml").write_text('model_provider = "ours"')
    command = ["codex", "exec", *options.split()]
    assert find_configured_urls(command, tmp_path, environment).get("OPENAI_BASE_URL") == url
    assert f'{key}="http://proxy/openai"' in with_proxy_arguments(command, environment)


@pytest.mark.parametrize("content", [b"\xff\x00[", b"a = " + b"[" * 10_000, b'openai_base_url = "http://ours'])
def test_broken_settings_stop_codex_and_leave_claude_codes_command_alone(content, environment, tmp_path):
    (tmp_path / ".codex" / "config.toml").write_bytes(content)
    (tmp_path / ".claude" / "settings.json").write_bytes(content)
    with pytest.raises(PlayheadError, match=r"cannot read Codex's base URL from .*config\.toml"):
        find_configured_urls(["codex"], tmp_path, environment)
    assert with_proxy_arguments(["claude"], environment, tmp_path) == ["claude"]


def test_claude_code_gets_an_override_if_its_settings_have_a_url(environment, tmp_path):
    (tmp_path / ".claude" / "settings.json").write_text('{"env": {"ANTHROPIC_BASE_URL": "http://ours"}}')
    assert find_configured_urls(["claude"], tmp_path, environment) == {"ANTHROPIC_BASE_URL": "http://ours"}
    _, flag, settings = with_proxy_arguments(["claude"], environment, tmp_path)
    assert (flag, json.loads(settings)) == ("--settings", {"env": {"ANTHROPIC_BASE_URL": "http://proxy/a"}})

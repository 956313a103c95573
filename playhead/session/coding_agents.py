"""Points a coding agent at the proxy when it takes its base URL from its own settings, and not from a variable.

Playhead reads those settings to learn where the calls should go, and overrides them with an argument. It changes no
file.
"""

import json
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.urls import is_http_url
from playhead.wire.values import Json, as_dict, as_str

# The programs that may stand before the agent's name, as in `npx @openai/codex`.
_LAUNCHERS = frozenset({"bun", "bunx", "env", "nice", "node", "npx", "pnpm", "pnpx", "time", "timeout", "yarn"})
_CODEX = re.compile(r"codex(?:\.js|@.*)?")
_CLAUDE_CODE = re.compile(r"claude|claude-code(?:@.*)?")


class UrlSetting(NamedTuple):
    """The setting from which a command takes its base URL."""

    variable: str
    """The SDK's variable that has the same meaning."""
    url: str
    """The URL that the user has set, or an empty text."""
    position: int
    """Where in the command an override belongs."""
    build_override: Callable[[str], list[str]]
    """Returns the arguments that set another URL."""


def find_configured_urls(command: Sequence[str], folder: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the base URL in the command's own settings, by the variable that it stands for."""
    setting = _find_setting(command, folder, environment)
    if setting and is_http_url(setting.url):
        return {setting.variable: setting.url}
    return {}


def with_proxy_arguments(command: Sequence[str], environment: Mapping[str, str], folder: Path = Path()) -> list[str]:
    """Return the command to start, given the environment that points at the proxy. Most commands stay as they are."""
    setting = _find_setting(command, folder, environment)
    if not setting:
        return list(command)
    override = setting.build_override(environment[setting.variable])
    return [*command[: setting.position], *override, *command[setting.position :]]


def _find_setting(command: Sequence[str], folder: Path, environment: Mapping[str, str]) -> UrlSetting | None:
    has_launcher = bool(command) and Path(command[0]).name in _LAUNCHERS
    for position, word in enumerate(command if has_launcher else command[:1], 1):
        name = Path(word).name
        if _CODEX.fullmatch(name):
            return _find_codex_setting(command, position, environment)
        if _CLAUDE_CODE.fullmatch(name):
            return _find_claude_code_setting(command, position, folder, environment)
        if word.endswith((".js", ".mjs", ".ts", ".py")):  # what follows are the arguments of the user's own script
            break
    return None


def _find_codex_setting(command: Sequence[str], start: int, environment: Mapping[str, str]) -> UrlSetting | None:
    home = _settings_folder(environment, "CODEX_HOME", ".codex")
    files = [] if "--ignore-user-config" in command else [home / "config.toml"]
    files += [home / f"{name}.config.toml" for name, _ in _option_values(command, start, "--profile", "-p")]
    settings: dict[str, Any] = {}
    for file in files:
        settings |= _flatten(_read_toml(file))

    # The override follows the user's last one, because a subcommand's -c can displace one that comes before it.
    position = start
    for assignment, end in _option_values(command, start, "--config", "-c"):
        key, _, text = assignment.partition("=")
        settings |= _flatten({key.strip(): _parse_value(text)})
        position = end

    provider = settings.get("model_provider", "openai")
    url_key = "openai_base_url" if provider == "openai" else f"model_providers.{provider}.base_url"
    url = as_str(settings.get(url_key))
    if provider != "openai" and not url:  # Codex lets nobody change its other built-in providers
        return None
    return UrlSetting("OPENAI_BASE_URL", url, position, lambda proxy: ["-c", f"{url_key}={json.dumps(proxy)}"])


def _find_claude_code_setting(
    command: Sequence[str], start: int, folder: Path, environment: Mapping[str, str]
) -> UrlSetting | None:
    """Claude Code reads the variable, unless the `env` of one of its settings files has it too."""
    variable = "ANTHROPIC_BASE_URL"
    if any(word.startswith(("--settings", "--setting-sources")) for word in command):
        return None  # an override would displace the user's own choice
    home = _settings_folder(environment, "CLAUDE_CONFIG_DIR", ".claude")
    for file in (folder / ".claude/settings.local.json", folder / ".claude/settings.json", home / "settings.json"):
        variables = as_dict(as_dict(jsontext.loads_or_none(_read_text(file))).get("env"))
        if url := as_str(variables.get(variable)):
            return UrlSetting(
                variable, url, start, lambda proxy: ["--settings", json.dumps({"env": {variable: proxy}})]
            )
    return None


def _settings_folder(environment: Mapping[str, str], variable: str, name_in_home: str) -> Path:
    if environment.get(variable):
        return Path(environment[variable])
    return Path(environment.get("HOME") or Path.home(), name_in_home)


def _option_values(command: Sequence[str], start: int, long: str, short: str) -> Iterator[tuple[str, int]]:
    """Yield each value of an option, with the position that follows it."""
    for position in range(start, len(command)):
        word = command[position]
        if word == "--":
            return
        if word in (long, short):
            if position + 1 < len(command):
                yield command[position + 1], position + 2
        elif word.startswith(f"{long}="):
            yield word.removeprefix(f"{long}="), position + 1
        elif word.startswith(short):
            yield word.removeprefix(short).removeprefix("="), position + 1


def _read_text(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig", "replace") if file.is_file() else ""
    except OSError:
        return ""


def _read_toml(file: Path) -> Json:
    """Read Codex's settings. Guessing at a broken file could send calls past the gateway that it names."""
    try:
        return tomllib.loads(_read_text(file))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise PlayheadError(f"cannot read Codex's base URL from {file}: {error}. Write it as TOML 1.0.") from None


def _parse_value(text: str) -> Any:
    """Read the value of a -c as Codex does: as TOML, or else as plain text."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return text.strip()


def _flatten(table: Json, prefix: str = "") -> Json:
    """Return a table's values by their dotted keys."""
    flat: Json = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat

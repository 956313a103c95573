"""`playhead doctor`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.options import AsJsonOption, ListenFlags, SettingsFlags
from playhead.render.terminal import out, out_json
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.cli.checks import Check
    from playhead.schemas.settings import Config


def doctor(
    listen: ListenFlags,
    settings: SettingsFlags,
    offline: Annotated[bool, typer.Option("--offline", help="Contact no upstream and no collector.")] = False,
    as_json: AsJsonOption = False,
) -> None:
    """Check the setup, and say what is wrong with it.

    It looks at the settings, ports, store and upstreams, and at the variables that would bypass the proxy.
    """
    from playhead.analysis.formatting import counted
    from playhead.cli import checks as data
    from playhead.cli import checks as network
    from playhead.cli import checks as variables
    from playhead.cli.checks import Check
    from playhead.config.home import Home
    from playhead.config.load import config_files
    from playhead.session.dotenv import find_dotenv
    from playhead.store.owner import dashboard_of

    settings.moved()  # a wrong flag is bad usage, and no finding
    home = Home.find(os.environ)
    checks: list[Check] = []
    configs: list[Config] = []

    def look(topic: str, found: Iterable[Check]) -> None:
        for check in _or_its_error(topic, found):
            checks.append(check)
            if not as_json:
                out(f"{check.state:<8} {check.topic:<10} {check.message}")

    def read_settings() -> Iterator[Check]:
        configs.append(settings.load(home))
        yield from _check_settings(configs[0], config_files(home, settings.config_file), os.environ)

    look("settings", read_settings())
    if serving := network.serving_port(home, listen.host):
        pages = f", with its dashboard at {dashboard_of(home)}" if home.owner_file.exists() else ""
        look("ports", [Check("ports", "ok", f"`serve` is on port {serving}{pages}")])
    else:
        look("ports", network.check_ports(listen))
    for config in configs:  # with wrong settings, these would look at the wrong things
        look("home", data.check_home(home, config))
        look("journal", data.check_journal(home, config, bool(serving)))
        look("store", data.check_store(home, config))
        look("upstreams", () if offline else network.check_upstreams(config, os.environ))
    look("telemetry", network.check_collector(os.environ, offline))
    look("variables", variables.check_variables(os.environ, find_dotenv([], Path()), serving or listen.port))
    problems, warnings = (sum(check.state == state for check in checks) for state in ("problem", "warning"))
    if as_json:
        out_json({"checks": checks})
    else:
        out(f"\n{counted(problems, 'problem')}, {counted(warnings, 'warning')}")
    raise typer.Exit(int(problems > 0))


def _or_its_error(topic: str, checks: "Iterable[Check]") -> "Iterator[Check]":
    from playhead.cli.checks import Check

    try:
        yield from checks
    except (PlayheadError, OSError) as error:
        yield Check(topic, "problem", str(error))


def _check_settings(config: "Config", files: Iterable[Path], environment: Mapping[str, str]) -> "Iterator[Check]":
    from playhead.cli.checks import Check
    from playhead.config.validate import idle_routes
    from playhead.proxy.settings import Settings

    keyless = Settings.live(config, environment).keyless
    read = [str(file) for file in dict.fromkeys(file.resolve() for file in files) if file.exists()]
    yield Check(
        "settings", "ok", f"read {' and '.join(read)}" if read else "there is no playhead.toml, and none is needed"
    )
    yield from (Check("settings", "warning", warning) for warning in idle_routes(config))
    for variable in (*(config.upstreams[name].api_key_env for name in keyless), config.handoff.webhook_env):
        if variable and not environment.get(variable, "").strip():
            yield Check("settings", "warning", f"they name the variable {variable}, which is not set")

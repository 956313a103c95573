"""Builds an evaluator from its name in the settings."""

from collections.abc import Mapping
from pathlib import Path

from playhead.config.validate import format_key_path, suggest_name
from playhead.evals.evaluators.base import Evaluator
from playhead.evals.evaluators.command import CommandEvaluator
from playhead.evals.evaluators.function import FunctionEvaluator
from playhead.evals.evaluators.judge import Judge
from playhead.journal.entries import Sink
from playhead.journal.environment import secrets_in_environment
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config


def create_evaluator(name: str, config: Config, environment: Mapping[str, str], journal: Sink | None) -> Evaluator:
    """Build an evaluator, without starting or sending anything. A judge records its calls in `journal`.

    Raises PlayheadError if there is no such evaluator, or if its model, file or program does not exist. Loading the
    settings does not check those, so that they cannot break a command that uses no evaluator.
    """
    settings = config.evaluators.get(name)
    if settings is None:
        suggestion = suggest_name(name, config.evaluators, "evaluators")
        raise PlayheadError(
            f"there is no evaluator '{name}'. {suggestion} "
            f"To add it, write [{format_key_path('evaluators', name)}] in playhead.toml."
        )

    keys = [environment.get(upstream.api_key_env or "", "").strip() for upstream in config.upstreams.values()]
    secrets = [*secrets_in_environment(environment), *filter(None, keys)]
    scrubber = Scrubber(secrets, Redactor.from_settings(config.redact))
    try:
        if settings.cwd and not Path(settings.cwd).is_dir():
            raise PlayheadError(f"there is no folder {settings.cwd}. Correct cwd.")
        if settings.python:
            return FunctionEvaluator(name, settings, environment, scrubber)
        if settings.command:
            return CommandEvaluator(name, settings, environment, scrubber)
        return Judge(name, config, environment, journal)
    except PlayheadError as error:
        raise PlayheadError(f"{format_key_path('evaluators', name)}: {error}") from None

"""The templates of webhooks, and the checks for the settings of handoffs and alerts.

No message quotes a URL or a variable's name, since the user may have put a secret in the wrong place.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from playhead.config.validate import VARIABLE_NAME, suggest_name
from playhead.schemas.alerts import AlertSettings, parse_window
from playhead.schemas.errors import PlayheadError
from playhead.schemas.projects import is_project_name
from playhead.schemas.runs import EXPERIMENT_TAG, JUDGE_TAG, JUDGED_RUN_TAG, TRIAL_TAG
from playhead.schemas.settings import Config, HandoffSettings
from playhead.schemas.urls import is_http_url
from playhead.schemas.webhooks import WebhookSettings

WebhookTemplate = str | dict[str, Any]

SECRET_PREFIX = "whsec_"

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_HANDOFF_PLACEHOLDERS = ("id", "run", "kind", "cause", "link", "time", "text")
_ALERT_PLACEHOLDERS = ("id", "alert", "state", "project", "metric", "value", "above", "message", "link", "time", "text")

_ALERT_NAME = re.compile(r"\w[\w .-]*")
_MAX_ALERTS = 50  # they are evaluated one after another, and each must fire within 30 s
_MAX_TAGS_LENGTH = 1000
_SHORTEST_WINDOW = timedelta(seconds=5)
_LONGEST_WINDOW = timedelta(days=31)


def fill_template(template: WebhookTemplate, values: Mapping[str, str]) -> Any:
    """Build a webhook's body. The values go into strings after parsing, so no value can change the body's shape."""
    if isinstance(template, str):
        return _fill_strings(json.loads(template), values)
    return _fill_strings(template, values)


def _fill_strings(node: Any, values: Mapping[str, str]) -> Any:
    match node:
        case dict():
            return {key: _fill_strings(item, values) for key, item in node.items()}
        case list():
            return [_fill_strings(item, values) for item in node]
        case str():
            return _PLACEHOLDER.sub(lambda placeholder: values[placeholder[1]], node)
    return node


def check_notice_settings(config: Config, path: Path) -> None:
    """Raise `PlayheadError` for the first mistake under `[handoff]` or `[[alerts]]`."""
    problems = [*_handoff_problems(config.handoff), *_alert_problems(config.alerts)]
    if problems:
        raise PlayheadError(f"{path}: {problems[0]}")


def _handoff_problems(handoff: HandoffSettings) -> Iterator[str]:
    if handoff.dashboard_url and not is_http_url(handoff.dashboard_url):
        yield "handoff.dashboard_url is not a URL. Start it with https://."
    for problem in _webhook_problems(handoff, _HANDOFF_PLACEHOLDERS):
        yield f"handoff.{problem}"


def _alert_problems(alerts: Sequence[AlertSettings]) -> Iterator[str]:
    if len(alerts) > _MAX_ALERTS:
        yield f"there are {len(alerts)} alerts, and at most {_MAX_ALERTS} are allowed. Remove some."
    for alert in alerts:
        place = f"the alert '{alert.name}'"
        if not _ALERT_NAME.fullmatch(alert.name):
            yield f"{place} needs a name of letters, digits, spaces, '.', '_' and '-'. Rename it."
        for problem in (*_threshold_problems(alert), *_window_problems(alert), *_scope_problems(alert)):
            yield f"{place} {problem}"
        if not alert.webhook and not alert.webhook_env:
            yield f"{place} tells nobody. Add webhook, or webhook_env to keep the URL out of the file."
        for problem in _webhook_problems(alert, _ALERT_PLACEHOLDERS):
            yield f"in {place}, {problem}"


def _threshold_problems(alert: AlertSettings) -> Iterator[str]:
    if alert.above is None and alert.metric != "new_cause":
        yield f"lacks above. Add the value of {alert.metric} past which it fires."
    is_unreachable_rate = alert.metric in ("error_rate", "fail_rate") and alert.threshold >= 1
    is_unreachable_share = alert.metric == "budget_used" and alert.threshold > 1
    if is_unreachable_rate or is_unreachable_share:
        yield f"has above = {alert.above:g}, but {alert.metric} is a share from 0 to 1. For 80%, write 0.8."


def _window_problems(alert: AlertSettings) -> Iterator[str]:
    try:
        window = parse_window(alert.window)
    except ValueError:
        yield 'has a window that is not a length of time. Write it like "30s", "5m", "1h" or "7d".'
        return
    if not _SHORTEST_WINDOW <= window <= _LONGEST_WINDOW:
        yield f'has window = "{alert.window}". Choose one from "5s" to "31d".'


def _scope_problems(alert: AlertSettings) -> Iterator[str]:
    if alert.project and not is_project_name(alert.project):
        yield "has a project that cannot exist. A project's name has up to 40 lower-case letters, digits, - and _."
    if alert.evaluator and alert.metric != "fail_rate":
        yield 'has evaluator, which goes only with metric = "fail_rate". Remove it.'
    if alert.metric == "budget_used" and (alert.model or alert.tags or alert.min_count > 1):
        yield "watches budgets, which only project can narrow. Remove model, tags and min_count."
    if alert.model and "*" in alert.model:
        yield "has a pattern as its model. Name one model, as the Overview page shows it."
    for key in alert.tags:
        if not key or "=" in key:
            yield 'has a tag whose name is empty or holds "=". Write it like tags = { flow = "support" }.'
        if key in (EXPERIMENT_TAG, TRIAL_TAG, JUDGE_TAG, JUDGED_RUN_TAG):
            yield f"has the tag {key}, but trials and judges' runs never count. Remove it."
    if sum(len(key) + len(value) + 20 for key, value in alert.tags.items()) > _MAX_TAGS_LENGTH:
        yield "has too many tags, or too long ones. Use fewer."


def _webhook_problems(settings: WebhookSettings, placeholders: Collection[str]) -> Iterator[str]:
    """Yield messages that each start with the name of a setting."""
    if settings.webhook and not is_http_url(settings.webhook):
        yield "webhook is not a URL. Start it with https://."
    if settings.webhook_env and not VARIABLE_NAME.fullmatch(settings.webhook_env):
        yield "webhook_env takes the name of a variable. For the URL itself, use webhook."
    variable = settings.secret_env
    if variable and (variable.startswith(SECRET_PREFIX) or not VARIABLE_NAME.fullmatch(variable)):
        yield "secret_env takes the name of a variable, not the secret. Export the secret in that variable."
    if settings.body is None:
        return
    try:
        example = fill_template(settings.body, dict.fromkeys(placeholders, ""))
        json.dumps(example, allow_nan=False)
    except KeyError as error:
        name = error.args[0]
        yield f"body has {{{name}}}, which is not a placeholder. {suggest_name(name, placeholders, 'names')}"
    except (ValueError, TypeError, RecursionError) as error:
        yield f'body is not JSON ({error}). Write it like body = {{ text = "{{text}}" }}.'

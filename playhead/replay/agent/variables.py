"""The variables that a replayed command takes from its tape: placeholders for its keys, and an experiment's own."""

from collections.abc import Collection, Mapping, Sequence

from playhead.journal.credentials import SHORTEST_CERTAIN
from playhead.proxy.dotenv_file import Dotenv
from playhead.proxy.variables import KEY_VARIABLE, SDKS
from playhead.replay.matching.take import RecordedCall
from playhead.replay.programs import passable
from playhead.schemas.exchange import PLACEHOLDER_KEY
from playhead.schemas.process import TRIAL_VARIABLES, Started
from playhead.wire.apis import api_of

NOWHERE = "http://tape.invalid"  # the address of an upstream that only the tape knows

# By SDK, the keys that it is used with. A group is left alone if any of it is set: SDKs complain about a second key.
_KEY_GROUPS = {name: [sdk.keys] for name, sdk in SDKS.items()}
_KEY_GROUPS["openai"] += [
    ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
    *((f"{name}_API_KEY",) for name in ("DEEPSEEK", "DASHSCOPE", "OPENROUTER")),
]
_OTHER_PROVIDERS = (
    *("AI_GATEWAY", "AZURE", "AZURE_AI", "CEREBRAS", "CO", "CODEX", "COHERE", "DEEPINFRA", "FIREWORKS"),
    *("GOOGLE_GENERATIVE_AI", "GROQ", "LITELLM_PROXY", "MISTRAL", "MOONSHOT", "NVIDIA", "PERPLEXITY", "TOGETHER"),
    *("VOYAGE", "XAI", "ZHIPUAI"),
)
PROVIDER_KEYS = frozenset(
    {name for groups in _KEY_GROUPS.values() for group in groups for name in group}
    | {f"{name}_API_KEY" for name in _OTHER_PROVIDERS}
    | {"AWS_BEARER_TOKEN_BEDROCK", "CLAUDE_CODE_OAUTH_TOKEN", "OPENAI_ADMIN_KEY"}
)


def hidden_keys(names: Collection[str], environment: Mapping[str, str], dotenv: Dotenv) -> dict[str, str]:
    """Placeholders for the real keys of these names, and for their copies in other variables.

    A key in `.env` or `.env.local` gets one too, since a loader leaves a variable alone once it is set.
    """
    given = dict(dotenv.values)
    for path, values in dotenv.others.items():
        if path.name == ".env.local":
            given |= values
    given |= environment
    hidden = {name: PLACEHOLDER_KEY for name in names if given.get(name)}
    keys = [given[name] for name in hidden if len(given[name]) >= SHORTEST_CERTAIN]
    for name, value in environment.items():
        for key in keys:
            if key in value and name not in names:
                value = hidden[name] = value.replace(key, PLACEHOLDER_KEY)
    return hidden


def placeholders(
    takes: Sequence[RecordedCall], recorded: Started | None, environment: Mapping[str, str], dotenv: Mapping[str, str]
) -> dict[str, str]:
    """For the unset keys that the recorded command had, and few others: an agent may choose its provider by them."""
    group_of = {name: group for groups in _KEY_GROUPS.values() for group in groups for name in group}
    exported, in_file = (recorded.keys, recorded.dotenv_keys) if recorded else ([], [])
    # A placeholder would hide what .env still has, which a tool that runs again needs.
    names = [name for name in exported if name in group_of or name not in dotenv]
    names += [name for name in in_file if name not in dotenv]
    calls = [take.exchange for take in takes]
    used = {name for call in calls for name in (call.upstream, (api_of(call.request) or "").partition("-")[0])}
    for sdk, groups in _KEY_GROUPS.items():
        is_known = any(name in exported or name in in_file for group in groups for name in group)
        if (takes and not recorded) or (sdk in used and not is_known):
            names += [group[0] for group in groups]
    unset = (name for name in names if not any(map(environment.get, group_of.get(name, (name,)))))
    return dict.fromkeys(filter(KEY_VARIABLE.fullmatch, unset), PLACEHOLDER_KEY)


def trial_variables(recorded: Started | None) -> dict[str, str]:
    """What an experiment told its agent. No other variable is taken from a tape, since many can make a program run."""
    given = recorded.trial if recorded else {}
    return {name: passable(given[name]) for name in TRIAL_VARIABLES if name in given}

"""A replay's advice names only the options of whatever started it."""

import ast
import tomllib

import msgspec
import pytest

from playhead.evals.suites.file import Case
from playhead.replay.advice import spell_allow_unverified, spell_option
from playhead.replay.agent import CommandAgent
from playhead.replay.options import ReplayContext, ReplayOptions
from playhead.schemas.errors import PlayheadError
from support.stories import Story

ODD_NAMES = ['say "hi"', "订房"]


def spell_everything(caller):
    lists = [spell_option(caller, option, ODD_NAMES) for option in ("allow_tools", "allow_network", "via")]
    return [*lists, spell_allow_unverified(caller)]


def test_the_advice_for_a_suite_can_be_pasted_into_a_case():
    text = "\n".join(line.removesuffix(" to the case") for line in spell_everything("suite"))
    case = msgspec.convert(tomllib.loads(text) | {"tape": "t"}, Case)
    assert (case.allow_tools, case.via, case.allow_unverified) == (tuple(ODD_NAMES), tuple(ODD_NAMES), True)


def test_the_advice_for_pytest_can_be_pasted_into_the_mark():
    arguments = ", ".join(line.removesuffix(" to the mark") for line in spell_everything("pytest"))
    keywords = ast.parse(f"mark({arguments})", mode="eval").body.keywords
    assert {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords} == {
        "allow_tools": ODD_NAMES,
        "allow_network": ODD_NAMES,
        "via": ODD_NAMES,
        "allow_unverified": True,
    }


@pytest.mark.parametrize("caller", ["suite", "pytest"])
@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({}, "allow_tools"),
        ({"via": ("URL=nowhere",)}, "via takes"),
        ({"allow_network": ("http://a b",)}, "allow_network takes"),
        ({"ignore": ("(",)}, "cannot ignore"),
    ],
)
def test_a_refusal_names_no_flag_of_the_replay_command(tmp_path, caller, settings, named):
    (story := Story()).talk(tools=["bash"]).uses("bash")
    options = ReplayOptions(command=("agent",), caller=caller, **settings)

    def start():
        options.check()
        CommandAgent(story.recording(), options, ReplayContext({"PLAYHEAD_HOME": str(tmp_path)}))

    with pytest.raises(PlayheadError, match=named) as refusal:
        start()
    assert "--" not in str(refusal.value)

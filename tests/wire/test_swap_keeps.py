"""A swap or an edit changes only what was asked."""

import json

import pytest

from playhead.schemas.messages import Message, ToolCallPart
from playhead.wire.neutral import Finish, ModelRequest, ModelResponse, RequestChanges
from playhead.wire.providers.anthropic_translation import to_anthropic_schema
from playhead.wire.providers.gemini_translation import to_gemini_schema
from playhead.wire.responses import parse_response
from playhead.wire.translation.json_schemas import to_object_schema
from playhead.wire.translation.system_prompt import with_system
from playhead.wire.translation.translator import Translator
from playhead.wire.translation.writers import WRITERS, write_reply
from support.replies import user
from support.stories import CITY

CACHED = {"cache_control": {"type": "ephemeral"}}


@pytest.mark.parametrize("framing", ["json", "sse"])
@pytest.mark.parametrize("api", WRITERS)
@pytest.mark.parametrize(
    ("reason", "finish"),
    [("UNEXPECTED_TOOL_CALL", Finish.FAILED), ("server_timeout", Finish.TRUNCATED), ("JAILBREAK", Finish.FILTERED)],
)
def test_a_reply_that_did_not_end_well_does_not_in_another_api(api, framing, reason, finish):
    reply = ModelResponse(
        model="m", message=Message("assistant", (ToolCallPart(None, "look", {}),)), finish_reason=reason
    )
    written = write_reply(api, Translator().answer(reply, ModelRequest(), "1", 0, RequestChanges()), framing)
    assert parse_response(api, written).finish is finish


@pytest.mark.parametrize("others", [[], ["mail"]])
def test_a_tool_keeps_its_namespace(others):
    tools = [
        {"type": "namespace", "name": name, "tools": [{"type": "function", "name": "look"}]}
        for name in (*others, "diary")
    ]
    call = {"type": "function_call", "call_id": "c1", "namespace": "diary", "name": "look", "arguments": "{}"}
    body = {
        "tools": tools,
        "input": [user("Hi"), call, {"type": "function_call_output", "call_id": "c1", "output": "ok"}],
    }
    translator = Translator()
    sent = translator.request("openai-responses", "openai-chat", body, False, RequestChanges())
    names = [tool["function"]["name"] for tool in sent.body["tools"]]
    assert names == (["mail__look", "diary__look"] if others else ["look"])
    assert sent.body["messages"][1]["tool_calls"][0]["function"]["name"] == names[-1]
    reply = ModelResponse(message=Message("assistant", (ToolCallPart("c2", names[-1], {}),)))
    [got] = json.loads(
        write_reply("openai-responses", translator.answer(reply, sent.ask, "1", 0, RequestChanges()), "json")
    )["output"]
    assert (got["namespace"], got["name"]) == ("diary", "look")


POST = {"properties": {"kind": {"const": "post"}, "city": {"type": "string"}}, "required": ["kind", "city"]}
MAIL = {"properties": {"kind": {"const": "mail"}, "box": {"type": "string"}}, "required": ["kind", "box"]}
BOTH = [{"$ref": "#/$defs/Post"}, {"$ref": "#/$defs/Mail"}]


@pytest.mark.parametrize(
    ("key", "required"), [("anyOf", ["kind"]), ("oneOf", ["kind"]), ("allOf", ["kind", "city", "box"])]
)
def test_references_at_the_top_of_a_schema_keep_their_fields(key, required):
    merged = to_object_schema({"$defs": {"Post": POST, "Mail": MAIL}, key: BOTH}, RequestChanges())
    assert (list(merged["properties"]), merged["required"]) == (["kind", "city", "box"], required)
    assert key == "allOf" or merged["properties"]["kind"] == {"anyOf": [{"const": "post"}, {"const": "mail"}]}


def test_a_schema_that_combines_itself_comes_to_an_end():
    node = {"allOf": [{"$ref": "#/$defs/Node"}, {"properties": {"next": {"allOf": [{"$ref": "#/$defs/Node"}, CITY]}}}]}
    schema = {"$defs": {"Node": node}, "$ref": "#/$defs/Node"}
    assert "next" in to_gemini_schema(to_object_schema(schema, RequestChanges()), RequestChanges())["properties"]
    assert "next" in to_anthropic_schema(schema, RequestChanges())["$defs"]["Node"]["properties"]


def test_anthropic_gets_only_the_formats_that_it_takes():
    fields = {name: {"type": "string", "format": name} for name in ("date", "binary", "format")}
    written = to_anthropic_schema({"type": "object", "properties": fields}, RequestChanges())["properties"]
    assert [one.get("format") for one in written.values()] == ["date", None, None]


def test_a_compaction_is_sent_as_its_summary():
    said = [{"type": "compaction", "content": "A move with a piano."}, {"type": "text", "text": "Fine."}]
    body = {
        "system": "Be brief.",
        "messages": [user("Long ago"), {"role": "assistant", "content": said}, user("Size?")],
    }
    sent = Translator().request("anthropic", "openai-chat", body, False, RequestChanges()).body["messages"]
    assert [one["content"].splitlines()[-1] for one in sent] == ["Be brief.", "A move with a piano.", "Fine.", "Size?"]


def blocks(*texts):
    return [{"type": "text", "text": text} | CACHED for text in texts]


ATTRIBUTION = "x-anthropic-billing-header: cch=1;"
OLD = ("You book tirps for our clients.\n", "Always be kind and brief.", "Never guess a price.")


@pytest.mark.parametrize("separator", ["", "\n\n"])
@pytest.mark.parametrize(
    "edits",
    [
        {"tirps": "trips"},
        {"kind": "firm"},
        {"brief.": "brief. Be quick.", "clients.": "clients.-US"},
        {"brief.": "brief.!"},
        {"a price": "any date"},
        {"tirps": "trips", "brief.": "short.", "Never": "Do not"},
    ],
)
def test_an_edit_of_some_words_changes_only_those(separator, edits):
    new = OLD
    for old_word, new_word in edits.items():
        new = [text.replace(old_word, new_word) for text in new]
    body = {"system": blocks(ATTRIBUTION, *OLD), "messages": [user("Hi")]}
    assert with_system("anthropic", body, separator.join(new)) == body | {"system": blocks(ATTRIBUTION, *new)}


def test_a_prompt_that_is_written_anew_is_one_block_and_still_cached():
    body = {"system": [{"type": "text", "text": OLD[1]}, *blocks(OLD[2])]}
    assert with_system("anthropic", body, "Answer in French") == {"system": blocks("Answer in French")}


@pytest.mark.parametrize(
    "new", ["You book trips for our clients.", "You book trips for our clients.\n\nThe user is in Rome."]
)
@pytest.mark.parametrize(("api", "field"), [("openai-chat", "messages"), ("openai-responses", "input")])
def test_a_later_system_message_is_sent_once_and_in_its_place(api, field, new):
    def body(first):
        return {
            field: [
                {"role": "developer", "content": first},
                user("Hi"),
                {"role": "system", "content": "The user is in Rome."},
            ]
        }

    assert with_system(api, body("You book tirps for our clients."), new) == body("You book trips for our clients.")


@pytest.mark.parametrize("first", ["Answer in English only.", "Answer in English\n\nBe kind.", "Be a pirate."])
def test_what_is_added_to_the_first_system_message_stays_in_it(first):
    def body(text):
        later = {"role": "system", "content": "The user is on the gold plan."}
        return {"messages": [{"role": "system", "content": text}, user("Hi"), later]}

    new = f"{first}\n\nThe user is on the gold plan."
    assert with_system("openai-chat", body("Answer in English"), new) == body(first)

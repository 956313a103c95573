"""Which tools change something."""

import pytest

from playhead.analysis.why.effects import Effect, ToolClues, find_effect

CHANGES, READS, UNKNOWN = Effect.CHANGES, Effect.READS, Effect.UNKNOWN


@pytest.mark.parametrize(
    ("name", "effect"),
    [
        ("createInvoice", CHANGES),
        ("jira.issue.delete", CHANGES),
        ("mcp__search__write_file", CHANGES),
        ("get_or_create_user", CHANGES),
        ("mailing_list_add", CHANGES),
        ("check_in_guest", CHANGES),
        ("order_pizza", CHANGES),
        ("set_status", CHANGES),
        ("cancelar_pedido", CHANGES),
        ("删除文件", CHANGES),
        ("getOrder", READS),
        ("order_status", READS),
        ("book_search", READS),
        ("get_cancel_fee", READS),
        ("TodoWrite", READS),
        ("run_shell_command", UNKNOWN),
        ("execute_sql", UNKNOWN),
        ("weather", UNKNOWN),
        ("", UNKNOWN),
    ],
)
def test_a_name_says_what_a_tool_does(name, effect):
    assert find_effect(name, ToolClues()) is effect


@pytest.mark.parametrize(
    ("description", "effect"),
    [
        ("Modifies a ticket.", CHANGES),
        ("Use this tool to book a desk.", CHANGES),
        ("Storniert eine Buchung.", CHANGES),
        ("注文を削除します", CHANGES),
        ("Returns the price of an order.", READS),
        ("查询订单并返回更新时间", READS),
        ("Debits the account.", CHANGES),
        ("The end of a lease. This cannot be undone.", CHANGES),
        ("Does not modify anything.", READS),
        ("Order desk (read-only).", READS),
        ("Deletes a file, unless it is read-only.", CHANGES),
        ("The order desk.", UNKNOWN),
    ],
)
def test_a_description_says_what_a_name_does_not(description, effect):
    assert find_effect("desk", ToolClues(description=description)) is effect


@pytest.mark.parametrize(
    ("name", "description", "effect"),
    [
        ("exchange_rate", "Get the rate of a currency.", UNKNOWN),
        ("verify_user", "Marks a user as verified.", UNKNOWN),
        ("return_parcel", "Returns a parcel to its sender.", CHANGES),
        ("delete_draft", "Returns whether the draft is gone.", CHANGES),
        ("search_web", "Sends a query to the search engine.", READS),
    ],
)
def test_a_description_casts_doubt_only_on_a_vague_name(name, description, effect):
    assert find_effect(name, ToolClues(description=description)) is effect


def test_the_setting_comes_before_the_annotation_and_that_before_the_method_and_the_name():
    assert find_effect("get_token", ToolClues(side_effects=True, is_read_only=True, method="GET")) is CHANGES
    assert find_effect("delete_draft", ToolClues(is_read_only=True, method="DELETE")) is READS
    assert find_effect("get_token", ToolClues(method="PUT")) is CHANGES
    assert find_effect("search", ToolClues(method="POST")) is READS
    assert find_effect("desk", ToolClues(method="POST")) is CHANGES

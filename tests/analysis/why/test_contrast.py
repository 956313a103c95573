"""Comparing a failed run with passing runs of its task."""

import uuid

import pytest

from playhead.schemas.settings import ToolSettings
from support.stories import Story
from support.tasks import answer_for, attempt

LOOK = ("get_locker", {"number": 7})
PAY = ("pay", {"method": "visa", "amount": 20})
PAY_WRONGLY = ("pay", {"method": "voucher", "amount": 20})
SEND = ("send_receipt", {"to": "kim"})


def summary(failed, *passing):
    """Explain a run that made these calls, given the calls of each passing run."""
    others = [attempt(*calls, ok=True) for calls in passing]
    return answer_for(attempt(*failed, ok=False), *others).explanation.summary


def is_blameless(failed, *passing):
    return summary(failed, *passing).startswith("No call that matters")


def test_the_argument_is_named_with_counts_and_the_cause_quotes_no_other_run():
    failed = attempt(("get_locker", {"number": 8}), PAY_WRONGLY, SEND, ok=False)
    explanation, cause = answer_for(failed, *[attempt(LOOK, PAY, SEND, ok=True) for _ in range(3)])
    assert explanation.summary == 'Step 4 called pay with method="voucher"; all 3 passing runs used "visa".'
    assert (explanation.basis, explanation.step) == ("contrast", failed.run().steps[3].id)
    assert explanation.suspects[0] == cause.step == explanation.step
    assert explanation.evidence[1].runs == ("passing-0", "passing-1", "passing-2")
    assert cause.message == 'pay was called with method="voucher", unlike in all 3 passing runs'


def test_a_missing_tool_is_named():
    explanation, cause = answer_for(attempt(PAY, ok=False), attempt(PAY, SEND, ok=True))
    assert (explanation.step, explanation.missing_tool, cause.tool) == (None, "send_receipt", "send_receipt")
    assert explanation.summary == "The run never called send_receipt; the passing run did."


def test_calls_that_are_surplus_or_too_few_are_named():
    assert summary([PAY, PAY], [PAY]).startswith("Step 4 repeated step 2, pay(")
    assert summary([PAY, SEND], [PAY]).endswith("the passing run did without that tool.")
    assert "only once; the passing run called it at least 2 times" in summary([PAY], [PAY, PAY_WRONGLY])
    assert "pay without amount; the passing run used 20" in summary([("pay", {"method": "visa"})], [PAY])


def test_a_call_that_failed_changed_nothing():
    declined = (*PAY_WRONGLY, "Error: the voucher has expired")
    assert is_blameless([declined, PAY], [PAY])
    assert is_blameless([PAY], [declined, PAY])
    assert "which failed with" in summary([declined, SEND], [PAY, SEND])


def test_the_right_call_that_failed_is_blamed_as_an_error():
    failed = attempt((*PAY, "Error: the bank is down"), SEND, ok=False)
    explanation, cause = answer_for(failed, attempt(PAY, SEND, ok=True))
    assert (explanation.basis, explanation.missing_tool, cause.kind) == ("error", None, "tool_error")


def test_order_and_spelling_are_no_evidence():
    assert is_blameless([SEND, LOOK, PAY], [PAY, SEND])
    assert is_blameless([("pay", {"amount": "20", "method": "visa", "coupon": None})], [PAY])
    assert is_blameless([("add", {"items": [1, 2.0]})], [("add", {"items": [2, 1]})])


def test_fields_that_are_combined_differently_are_evidence():
    def split(visa, cash):
        return [("pay", {"parts": [{"by": "visa", "sum": visa}, {"by": "cash", "sum": cash}]})]

    assert summary(split(5, 15), split(15, 5)).startswith('Step 2 called pay with parts=[{"by": "visa", "sum": 5}')


def test_whatever_one_passing_run_did_is_not_wrong():
    assert is_blameless([PAY_WRONGLY], [PAY], [PAY], [PAY_WRONGLY])
    assert is_blameless([PAY], [PAY, SEND], [PAY])


def test_an_argument_counts_only_if_two_passing_runs_agree_on_it():
    cash = ("pay", {"method": "cash", "amount": 20})
    assert is_blameless([PAY_WRONGLY], [PAY], [cash])
    assert summary([PAY_WRONGLY], [PAY], [cash], [PAY]).endswith('2 of 3 passing runs used "visa".')


def test_free_text_is_evidence_only_where_passing_runs_agree_on_it():
    def mail(text):
        return [("send_mail", {"to": "kim", "body": text})]

    assert is_blameless(mail("All paid"), mail("Your locker is yours for another year."))
    assert "weak evidence" in summary(mail("Not paid"), mail("All paid"), mail("All paid"))


def test_fresh_ids_are_no_evidence():
    def order(cart, payment):
        keys = {"ref": str(uuid.uuid4()), "idempotencyKey": f"k{cart}", "url": f"/carts/{cart}"}
        return [("create_cart", {}, f'{{"id": {cart}}}'), ("pay", {"cart": cart, **keys, "method": payment})]

    assert is_blameless(order(17, "visa"), order(18, "visa"))
    assert 'with method="cash"' in summary(order(17, "cash"), order(18, "visa"))


def test_short_random_ids_and_codes_of_letters_are_no_evidence():
    def order(ref, code):
        return [("create_cart", {"ref": ref}, f"Your code is {code}."), ("pay", {"code": code})]

    assert is_blameless(order("9f3a61c2", "QWZXKP"), order("0b77d4e1", "HATMOL"))
    assert 'ref="ab123456"' in summary(order("ab123456", "QWZXKP"), order("ab123457", "QWZXKP"))


def test_an_id_is_not_random_if_passing_runs_agree_on_it():
    wrong, right = ([("cancel", {"order": str(uuid.UUID(int=number))})] for number in (1, 2))
    assert summary(wrong, right, right).startswith("Step 2 called cancel with order=")


def test_a_request_id_is_evidence_if_it_says_what_to_act_on():
    def approve(request):
        return [("list_requests", {}, "R-7 R-8"), ("approve", {"request_id": request, "by": "kim"})]

    assert 'approve with request_id="R-7"' in summary(approve("R-7"), approve("R-8"))
    assert is_blameless(approve("call-1"), approve("call-2"))


def test_another_number_in_a_text_is_weak_evidence():
    def mail(text):
        return [("send_mail", {"to": "kim", "body": text})]

    right = [mail("We have refunded 50 euros."), mail("Your 50 euros are on their way.")]
    assert summary(mail("You get 500 euros back."), *right).endswith("only a number in the text differs).")
    assert summary(mail("You get 500 euros back."), right[0]).startswith("Step 2 called send_mail with body=")
    assert is_blameless(mail("You get 50 euros back within 3 days."), *right)


def test_a_long_statement_counts_for_a_tool_that_runs_anything():
    def sql(column):
        return [("run_sql", {"query": f"UPDATE lockers SET {column} = true WHERE owner = 'kim'"})]

    assert summary(sql("closed"), sql("paid"), sql("paid")).startswith("Step 2 called run_sql with query=")


@pytest.mark.parametrize("lookup", ["list_lockers", "lockers"])
def test_a_wrong_choice_among_ids_that_both_runs_saw_is_evidence(lookup):
    listing = (lookup, {}, "L-1 L-2")
    assert 'with locker="L-1"' in summary(
        [listing, ("rent", {"locker": "L-1"})], [listing, ("rent", {"locker": "L-2"})]
    )


def test_a_lookup_is_blamed_only_where_nothing_else_is_done():
    other_look = ("get_locker", {"number": 8})
    assert is_blameless([other_look, PAY], [LOOK, PAY])
    assert is_blameless([other_look, LOOK], [LOOK])
    assert summary([other_look], [LOOK]).endswith("(weak evidence: no call of these runs changes anything).")


def test_a_response_is_blamed_only_for_another_number():
    passing = attempt(PAY, ok=True, answer="You paid 20 euros.")
    assert answer_for(attempt(PAY, ok=False, answer="All settled."), passing).explanation.step is None
    explanation, _ = answer_for(attempt(PAY, ok=False, answer="That was 200."), passing)
    assert explanation.summary.startswith("Step 3 answered with 200; the passing run answered with 20 (weak")


@pytest.mark.parametrize(("side_effects", "named"), [(True, "get_locker"), (False, "pay")])
def test_the_setting_says_which_calls_matter(side_effects, named):
    failed = attempt(("get_locker", {"number": 8}), PAY_WRONGLY, ok=False)
    failed.config = Story(tools={"get_locker": ToolSettings(side_effects=side_effects)}).config
    assert answer_for(failed, attempt(LOOK, PAY, ok=True)).cause.tool == named


def test_a_tool_of_unknown_effect_is_weak_evidence():
    explanation, _ = answer_for(attempt(("maksa", {"tapa": "a"}), ok=False), attempt(("maksa", {"tapa": "b"}), ok=True))
    assert "weak evidence" in explanation.summary
    assert "side_effects" in explanation.advice[0]


def test_a_request_that_no_model_asked_for_counts_by_its_method():
    failed, passing = attempt(ok=False), attempt(ok=True)
    failed.http("/lockers/9", {}, method="GET")
    failed.http("/lockers/8", {}, method="DELETE")
    passing.http("/lockers/7", {}, method="DELETE")
    assert 'DELETE trip/lockers/… with path="/lockers/8"' in answer_for(failed, passing).explanation.summary


def test_runs_share_a_group_if_the_same_argument_of_the_same_tool_decided():
    def signature(*calls):
        return answer_for(attempt(*calls, ok=False), attempt(PAY, ok=True)).cause.signature

    assert signature(PAY_WRONGLY) == signature(LOOK, ("pay", {"method": "cash", "amount": 20}))
    others = [signature(PAY_WRONGLY), signature(("pay", {"method": "visa", "amount": 2})), signature(), signature(PAY)]
    assert len(set(others)) == 4

"""Every kind of page is readable on a small screen, and accessible in light and dark.

A new page needs a line in `PAGES`, and the `ids` fixture must record whatever the page shows.
"""

from collections import defaultdict
from urllib.parse import urlsplit

import pytest

from playhead.dashboard.routes import docs
from playhead.dashboard.routing import is_for_programs
from support.browser import page_of
from support.http import wait_for
from support.lab import Lab
from support.page_checks import accessibility_problems, layout_problems, sorting_problems
from support.processes import Workspace
from support.provider import question
from support.site import GIFT_FIRST, PAYMENT_SETTINGS, booker, failed_booking, payer, payment, site_in, support_chat
from support.stories import Story

pytestmark = pytest.mark.slow

PAGES = [
    "/",
    "/calls",
    "/calls?kind=tool",
    "/failures",
    "/sessions",
    "/session?id=refunds",
    "/users",
    "/keys",
    "/audit",
    "/overview",
    "/tools",
    "/routes",
    "/policies/{policy}",
    "/alerts",
    "/versions",
    "/budgets",
    "/versions/{version}",
    "/review",
    "/evaluators",
    "/comparisons",
    "/comparisons/new",
    "/comparisons/{comparison}",
    "/comparisons/{unfinished}/resume",
    "/experiments",
    "/experiments/{experiment}",
    "/experiments/{experiment}/trials",
    "/runs/booking",
    "/runs/unpaid",
    "/runs/unpaid/why/fix",
    "/jobs/{proof}",
    "/steps/{routed_step}",
    "/steps/{step}/replay",
    "/diff?a=unpaid&b=paid",
    "/saved-test?run=booking",
    "/delete?run=booking",
    "/docs",
]
DOWNLOADS = {"/saved-test/download"}

LONG_TASK = "Book a quiet room near the station in Rome, as in https://hotels.example/" + "offer" * 20
SETTINGS = f"""
{PAYMENT_SETTINGS}
[prices]
"*" = {{ input = 3.0, output = 15.0 }}

[models]
frankfurt = {{ upstream = "openai", name = "large-eu", tags = {{ region = "eu" }} }}
virginia = {{ upstream = "openai", name = "large-us", tags = {{ region = "us" }} }}

[[routes]]
name = "stay-in-the-european-union"
when = {{ model = "large" }}
require = {{ region = "eu" }}
candidates = ["virginia", "frankfurt"]
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with site_in(tmp_path_factory.mktemp("site"), SETTINGS) as site:
        yield site


def finished_job(site, path, **request):
    started = site.ask(path, request)
    assert started.status == 202, started.text
    return wait_for(lambda: (job := site.api(f"jobs/{started.json['id']}"))["state"] != "running" and job)


@pytest.fixture(scope="module")
def ids(site):
    """Record something for every page to show, and return the ids that `PAGES` needs."""
    step = site.tell(failed_booking("booking", LONG_TASK))["steps"][2]
    site.tell(payment("paid", "credit", task="Pay the bill"))
    site.tell(payment("unpaid", task="Pay the bill"))
    revised = Story("revised")
    revised.tick(600)
    revised.talk("Pay the bill", GIFT_FIRST.replace("gift", "named"), ["look", "pay"]).says()
    changed = site.tell(revised)
    site.tell(support_chat("chat", user="ada.lovelace@analytical-engines.example", session="refunds"))
    site.tell(support_chat("other-chat", user="grace", session="delays", minute=5))
    routed = site.serve.post("/openai/chat/completions", question("Where is my data?", model="large"))

    site.answers_with(payer("credit", "gift"))
    proof = finished_job(site, "runs/unpaid/why/proof", simulate=["tools"], budget=1)

    site.answers_with(booker)
    finished_job(site, "comparisons", model="openai/small", budget=1)
    comparison = site.api("comparisons")["comparisons"][0]
    out_of_budget = finished_job(site, "comparisons", model="openai/tiny", budget=0.000001)

    lab = Lab(site.workspace, lambda answer: site.answers_with(answer) or site.provider)
    lab.set_up([{"then": "answer *= variant == 'full'"}, {}])
    return {
        "step": step["id"],
        "routed_step": routed.step,
        "version": changed["steps"][0]["version"],
        "proof": proof["id"],
        "experiment": lab.cli().report["id"],
        "comparison": comparison["id"],
        "unfinished": out_of_budget["form"].split("/")[2],
        "policy": site.api("policies")["policies"][0]["id"],
    }


def problems_of(page):
    problems = sorting_problems(page)
    problems += accessibility_problems(page, "light")
    problems += layout_problems(page, 768)
    problems += layout_problems(page, 400)
    problems += accessibility_problems(page, "dark")
    page.evaluate("document.querySelectorAll('details').forEach((fold) => (fold.open = true))")
    return problems + layout_problems(page, 400)


def test_every_route_of_a_page_is_visited():
    routes = [route for registry in (*docs.REGISTRIES, docs.routes) for route in registry.router.routes]
    page_routes = [route for route in routes if "GET" in route.methods and not is_for_programs(route.path)]
    visited = set()
    for page in PAGES:
        path = urlsplit(page.format_map(defaultdict(lambda: "id"))).path
        visited.add(next(route.path for route in page_routes if route.path_regex.match(path)))
    assert visited == {route.path for route in page_routes} - DOWNLOADS


@pytest.mark.parametrize("path", PAGES)
def test_a_page_is_readable_and_accessible(browser, site, ids, path):
    with page_of(browser, site.serve, viewport={"width": 1440, "height": 900}) as page:
        assert page.goto(path.format_map(ids)).status == 200
        assert problems_of(page) == []


def test_the_page_of_an_error_is_readable_and_accessible(page):
    assert page.goto("/runs/missing").status == 404
    page.problems.clear()  # the browser logs the status
    assert problems_of(page) == []


def test_the_login_page_is_readable_and_accessible(browser, tmp_path):
    with Workspace(tmp_path) as workspace, page_of(browser, workspace.serve(PLAYHEAD_TOKEN="t" * 32)) as page:
        assert page.goto("/").status == 401
        page.problems.clear()  # the browser logs the status
        assert problems_of(page) == []


def test_the_checks_find_a_bad_page(page):
    page.set_content(
        '<html lang="en"><title>Bad</title><p style="width: 20px; overflow-wrap: anywhere">Squeezed text</p>'
        '<p style="width: 900px; color: #eee">Wide and pale</p>'
    )
    assert layout_problems(page, 400) == ["at 400 px, squeezed: Squeezed text", "at 400 px, the page scrolls sideways"]
    [problem] = accessibility_problems(page, "light")
    assert "color-contrast" in problem

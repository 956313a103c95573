"""The route for the page of budgets."""

from msgspec import Struct

from playhead.dashboard.routing import AppServices, RouteRegistry
from playhead.schemas.budgets import BudgetUse

routes = RouteRegistry("Figures")


class BudgetsPage(Struct, frozen=True):
    """Spending against each budget."""

    budgets: list[BudgetUse]
    """The budgets, with the largest share first. Of the end users under `each_user`, it has the 100 in each project
    who spent the most today, and the 100 who spent the most this month."""
    has_user_default: bool
    """Whether `each_user` gives a budget to end users who are not listed."""


@routes.page("/budgets", "budgets.html")
def budgets(services: AppServices) -> BudgetsPage:
    """Show how much of each budget is spent, in the current UTC day or month."""
    database = services.database()
    service = services.recorder.budgets
    services.recorder.sync_budgets()
    return BudgetsPage(service.list_use(database), service.has_user_default(services.caller.project))

"""The routes for alerts: their state, their history, and test notices."""

from typing import Annotated

from fastapi import Path, Request, Response

from playhead.dashboard.alerts.watch import AlertWatch
from playhead.dashboard.routing import AppServices, FormFields, RouteRegistry
from playhead.dashboard.services import Services
from playhead.dashboard.templating import render_page
from playhead.schemas.alerts import AlertList, PastNotice
from playhead.schemas.errors import NotFoundError
from playhead.schemas.webhooks import Delivery
from playhead.store.alerts import list_notices
from playhead.store.database import StoreError

_MAX_HISTORY = 200

routes = RouteRegistry("Figures")


@routes.page("/alerts", "alerts.html", stable=True)
def alerts(services: AppServices) -> AlertList:
    """List each alert's state, and the latest notices with their delivery.

    A project's member gets only the alerts that name that project. This also answers while the store is down.
    """
    watches = _list_visible(services)
    try:
        rows = list_notices(services.database(), _MAX_HISTORY)
    except StoreError:
        # An evaluation may still be waiting for the store, and its last result may no longer hold.
        statuses = [watch.describe_as_unknown("The store cannot be read.") for watch in watches]
        return AlertList(statuses, None, services.alerts.dashboard_url)
    history = [PastNotice(row.notice, row.delivery) for row in rows]
    return AlertList([watch.status for watch in watches], history, services.alerts.dashboard_url)


@routes.post("/api/alerts/{name}/test", takes=None, status=200)
def test_alert(services: AppServices, name: Annotated[str, Path(description="An alert's name.")]) -> Delivery:
    """Send a test notice to an alert's webhook, and say whether it arrived.

    The notice has the state `test`, and the alert's template and signature. Playhead tries once, and keeps no record.
    """
    for watch in _list_visible(services):
        if watch.alert.name == name:
            return watch.send_test()
    raise NotFoundError(f"there is no alert named '{name[:200]}'. The Alerts page lists them.")


@routes.unlisted("POST", "/alerts")
def test_alert_from_form(request: Request, services: AppServices, form: FormFields) -> Response:
    name = form.get("name", "")
    delivery = test_alert(services, name)
    return render_page(request, "alerts.html", "/api/alerts", view=alerts(services), tested=name, test_result=delivery)


def _list_visible(services: Services) -> list[AlertWatch]:
    """An alert without a project counts the runs of all projects, so no project's member may see it."""
    return [watch for watch in services.alerts.watches if services.caller.project in (None, watch.alert.project)]

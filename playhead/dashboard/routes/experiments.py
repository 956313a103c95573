"""What `playhead experiment` has found."""

from fastapi import Response

from playhead.dashboard.services import Services
from playhead.dashboard.site import RouteRegistry
from playhead.dashboard.views.experiments import ExperimentPage, Experiments, experiment_page, experiments_in
from playhead.replay.experiments.markdown import markdown_of
from playhead.schemas.jsontext import encodable


def add_experiments(site: RouteRegistry, services: Services) -> None:
    @site.page("/experiments", "experiments.html", "Experiments")
    def experiments() -> Experiments:
        """List what `playhead experiment` has found, newest first."""
        return experiments_in(services.recorder.current())

    @site.page("/experiments/{id}", "experiment.html", "Experiments")
    def experiment(id: str) -> ExperimentPage:
        """Get an experiment's report, as far as it has got."""
        return experiment_page(services.recorder.current(), id)

    @site.get("/api/experiments/{id}/report.md", "Experiments")
    def experiment_markdown(id: str) -> Response:
        """Get an experiment's report as Markdown."""
        text = markdown_of(experiment_page(services.recorder.current(), id).experiment)
        return Response(encodable(text), media_type="text/plain")

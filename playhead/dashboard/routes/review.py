"""The review queue, in which a person scores runs one after another, and the evaluators' agreement with people."""

from playhead.dashboard.routing import RouteRegistry

routes = RouteRegistry("Review")

"""The review queue, in which a person scores runs, and how often each evaluator agrees with people."""

from playhead.dashboard.routing import RouteRegistry

routes = RouteRegistry("Review")

"""Rewrites requests for a replay: into another API, for another model, or with an edited prompt."""

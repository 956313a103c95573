"""Explains why a run failed, from its own errors and from passing runs of the same task. It never calls a model."""

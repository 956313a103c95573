"""Holds each run to its limits, and to a person's order to stop."""

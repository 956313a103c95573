"""Stored steps as OpenTelemetry spans."""

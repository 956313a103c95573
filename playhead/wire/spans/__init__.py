"""Reads OpenTelemetry spans: `otlp` decodes a request, and `reading` finds the call that a span reports."""

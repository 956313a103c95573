"""Export stored steps as OpenTelemetry spans."""

"""A run's status, cause and findings, from its steps and events as they arrive."""

"""The demo's experiment: an agent whose parts can be switched off, its tasks, and its scripted model."""

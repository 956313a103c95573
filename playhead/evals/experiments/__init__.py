"""Runs variants of an agent on a set of tasks, and measures how they differ."""

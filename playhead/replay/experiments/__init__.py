"""Experiments: every variant of an agent runs every task, and each is compared with the first."""

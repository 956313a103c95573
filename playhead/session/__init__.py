"""Runs a user's command behind a proxy of its own."""

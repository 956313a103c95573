"""The network guards that a replayed command loads at its start.

This folder goes on the command's `PYTHONPATH`, so it must hold nothing else.
"""

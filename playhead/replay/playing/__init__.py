"""What stands behind a replay's proxy in the place of the upstreams.

Start at `stage`, which chooses who answers each call. The `player` gives the answers that come from the tape.
"""

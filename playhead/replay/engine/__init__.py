"""Replays a recording with no command: Playhead calls the model, and answers its tool calls from the recording.

Start at `engine`. It splits the recording into conversations of `turns`, and a `driver` takes each conversation turn by
turn. The `client` sends the calls, and `costs` fits each into a budget.
"""

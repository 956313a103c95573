"""Replays a recording with no agent: the engine asks the model, and answers its tool calls from the recording.

`engine` cuts the recording into `loops`. A `driver` takes each of them turn by turn, and the `caller` sends the calls.
"""

"""Runs an agent against a recording, and judges whether the agent repeated what it did in the recording.

Start at `run`. A replay has two halves:

1. An `Agent` replays the recording with some `options`, and only collects facts in a `result`. The agent is either
   the user's command (`agent`) or Playhead's own tool loop (`engine`).
2. `verdict` turns that result into a `report`. It does no I/O.

Under a command, `transport` decides who answers each request:

    mocks       a result or a fault that the user made up
    player      the recorded response, which `matching` finds
    simulation  a result that a model makes up, if the user asked for that
    live        a real upstream, once the replay has gone live

`offline` keeps the command off the network. `diff` compares any two runs, and `fork` starts a replay from the
dashboard. `api` is the public Python API, which runs each replay in a `worker` process.
"""

"""Plays a recording again, and judges how that went.

A `plan` says what is asked. `replaying` starts it, under the user's command (`agent`) or with none (`engine`), and
either ends in a `report`. Under a command, a request takes this way:

    matching    finds the recorded call that it repeats
    playing     chooses who answers it, and plays the tape's reply
    mocks       answers with what the user has made up
    live        sends it to a real upstream, once the replay is past its playhead
    judging     holds the whole replay against its recording

`comparing`, `suites` and `experiments` run many replays, and `from_here` one that a page asks for. `api` and `views`
are the public Python API, which like a suite runs each replay `apart`, in a `worker` process.
"""

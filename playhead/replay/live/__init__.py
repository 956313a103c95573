"""What a replay does past its playhead: where a call goes, and how it is changed on its way.

Under a command, every live call leaves through the `outlet`. One for another model then goes through the `swap`, which
the engine uses too.
"""

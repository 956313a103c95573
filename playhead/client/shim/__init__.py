"""`playhead mcp`, the shim that sits between an MCP client and a server that speaks over stdio.

`hosts.py` finds the `playhead run` or `playhead replay` that the shim is under. In a replay, `replay.py` answers the
client from the recording. Otherwise `live.py` runs the real server, and `log.py` records the lines that pass.
"""

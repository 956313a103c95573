"""`playhead mcp`, which stands in for an MCP server over stdio.

`hosts` finds out what it is under. In a replay `taped` answers the client, and `forked` starts the server once that
goes live. Otherwise `live` runs the server. A `conversation` sorts a server's lines into exchanges, and one of the
`books` writes those down.

The client is waiting, so `live` starts the server first, and only then imports what records.
"""

"""`playhead mcp`, which stands in for an MCP server over stdio. It imports little before the server has started."""

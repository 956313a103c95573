"""Code that runs on the agent's side: the tool hook, labels, gates, handoffs and the MCP shim.

This code must never break the agent. The modules that the agent imports use only the standard library. The shim runs in
its own process, and may use other packages.
"""

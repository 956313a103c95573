"""Code that runs on the agent's side: the tool hook, labels, gates, handoffs and the MCP shim.

None of it may break the agent. What the agent imports uses only the standard library. The shim is a process of its
own, and may use more.
"""

"""What runs on the agent's side, and must never break it: the tool hook, labels, events and the MCP shim.

What the agent imports from here needs only the standard library. The shim is a process of its own, and may use more.
"""

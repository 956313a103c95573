"""What `playhead demo` runs: small agents, and the scripted provider that stands in for their model."""

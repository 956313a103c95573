"""`playhead demo`: small agents, and the scripted provider that they talk to."""

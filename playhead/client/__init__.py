"""What runs on the agent's side. It needs only the standard library, and never breaks the agent."""

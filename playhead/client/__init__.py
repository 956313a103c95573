"""What runs on the agent's side, and never breaks it. What the agent imports needs only the standard library."""

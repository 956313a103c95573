"""An agent with parts to switch off, its tasks, and the model that is scripted for it."""

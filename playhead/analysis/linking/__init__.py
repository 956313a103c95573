"""Decides which run a request belongs to, and which earlier step it follows. Start reading at `linker`."""

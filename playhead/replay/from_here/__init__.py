"""A replay from one step, as a page asks for it: with no command, no function and no URL of its own."""

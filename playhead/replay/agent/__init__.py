"""A replay under the user's own command: what is checked before it starts, and how it is led to the tape."""

"""Replays a command on a throwaway layer over its folder, so that its shell and edit tools change no real file."""

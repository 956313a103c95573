"""Bytes to neutral messages and back. Pure: it knows no socket, file or clock."""

"""Bytes to neutral messages. Pure: it knows no socket, file or clock."""

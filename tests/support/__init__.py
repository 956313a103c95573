"""Servers, processes and builders that the tests share. Everything here stays on loopback."""

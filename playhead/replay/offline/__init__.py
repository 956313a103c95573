"""Keeps the command of an offline replay off the network."""

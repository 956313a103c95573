"""The layers that a request passes through on its way to an upstream."""

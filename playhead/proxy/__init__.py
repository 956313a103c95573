"""The request path: accepts a call, records it, sends it through the transports and streams the response back."""

"""The dashboard's routes, by subject. Most pages have a JSON route at the same path under /api.

A route's docstring and the descriptions of its parameters are its entry in the API reference. The name of its function
is its OpenAPI operation id, so it must not change.
"""

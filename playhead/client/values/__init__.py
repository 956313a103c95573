"""A Python value as plain JSON, and beside it a recipe for what JSON does not say: which parts were of which type.

The JSON is what people, matching and other languages see. A value that is JSON already has no recipe.
"""

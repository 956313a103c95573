"""The evaluators of `[evaluators.NAME]`: a judge, a Python function or a command. `registry.py` builds them."""

"""The command line, with one module for each command or family of commands.

Every start imports all of the command modules. So each command imports anything slow inside its function.
A command's docstring is its `--help`, and also its entry in the manual's reference.
"""

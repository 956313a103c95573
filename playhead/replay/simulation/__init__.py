"""Lets a replay go on where its recording has no answer, with a model in the part of a tool or of the user.

`simulator` asks the model, with the `prompts` and the real `results` of tools. The engine calls it from its driver, and
a command's replay calls it through `tool_traffic`.
"""

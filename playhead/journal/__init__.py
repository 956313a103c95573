"""The files that carry calls from a proxy to the recorder: scrub, append, tail, acknowledge."""

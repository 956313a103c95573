"""The benchmarks behind docs/performance.md.

Each part is a module with a function `measure`, which yields figures. `make benchmark` runs them all.
"""

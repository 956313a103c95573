"""The figures of docs/performance.md. `make benchmark` takes them all."""

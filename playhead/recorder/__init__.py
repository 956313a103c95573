"""The recorder, which reads the journal, analyzes each call, and writes the results to the store."""

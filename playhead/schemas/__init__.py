"""The data types and settings that every other folder shares, and the store's SQL migrations."""

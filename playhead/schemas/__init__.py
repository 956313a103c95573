"""The types, settings and file formats that every other folder shares."""

"""The journal: the files through which calls pass from a proxy to the recorder, with credentials removed first."""

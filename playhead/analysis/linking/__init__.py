"""Where a request belongs: its run, its parent and the rule that says so."""

"""From the journal, through analysis, into the store."""

"""The file formats that users handle: tapes and backups, and the pieces that requests are split into."""

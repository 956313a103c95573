"""What `playhead doctor` looks at."""

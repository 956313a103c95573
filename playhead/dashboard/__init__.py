"""The web pages and the JSON API, and the child process of `playhead serve` that runs them with the recorder."""

"""The dashboard's "replay from here". Its requests come over HTTP, so they can name no command, function or URL."""

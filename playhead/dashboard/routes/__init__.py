"""The addresses of the pages and of their JSON twins."""

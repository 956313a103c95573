"""ClickHouse: connect, migrate, write, query."""

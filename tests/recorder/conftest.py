from support.store import database, drain, engine, home  # noqa: F401

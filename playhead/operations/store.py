"""The interface through which commands read and change runs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec, Protocol, TypeVar

if TYPE_CHECKING:
    from playhead.operations.local import LocalStore
    from playhead.store.database import Database

P = ParamSpec("P")
T = TypeVar("T")


class Store(Protocol):
    """Runs the functions of `catalog` where the runs are kept."""

    def read(self, query: "Callable[Concatenate[Database, P], T]", /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function that needs only the database, as in `store.read(get_run, "ticket-9")`."""

    def perform(self, action: "Callable[Concatenate[LocalStore, P], T]", /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function that also needs the store's home, its settings or the caller."""

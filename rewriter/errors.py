"""The errors that reach users."""

from collections.abc import Iterator
from contextlib import contextmanager


class MeshpassError(Exception):
    """Bad input, or a rewrite that cannot be made safely. The message names the cause and the way out."""


@contextmanager
def os_failures(doing: str) -> Iterator[None]:
    """Turns an OSError into a message. `doing` completes "cannot"."""
    try:
        yield
    except OSError as error:
        raise MeshpassError(f"cannot {doing}: {error.strerror or error}") from error

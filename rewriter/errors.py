"""The errors that reach users."""


class MeshpassError(Exception):
    """Bad input, or a rewrite that cannot be made safely. The message names the cause and the way out."""

"""The saved programs that `example:NAME` loads."""

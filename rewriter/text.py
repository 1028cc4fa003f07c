"""Text for messages and reports: safe to show, and short."""

from collections.abc import Callable, Sequence
from typing import Any

LONGEST_LIST = 6


def printable(text: str) -> str:
    """`text` with control characters, bidi marks and lone surrogates written as Python escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def elided(items: Sequence[Any], show: Callable[[Any], str] = str, first: int = 0) -> str:
    """Items joined by commas. Of a long list, only a few from position `first` on."""
    if len(items) <= LONGEST_LIST:
        return ", ".join(map(show, items))
    shown = [show(item) for item in items[first : first + LONGEST_LIST // 2]]
    rest = len(items) - first - len(shown)
    return ", ".join([f"...{first} more"] * (first > 0) + shown + [f"...{rest} more"] * (rest > 0))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"

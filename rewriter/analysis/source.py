"""The line of the model's source that made an op."""

import re
from functools import lru_cache

from ..ir import Op
from ..ir.attrs import CALL_STACK

_FRAME = re.compile(r'\s*File "(.*)", line (\d+)')
_LIBRARY = re.compile(
    r"(site|dist)-packages[/\\]|[/\\]paddle[/\\](base|fluid|nn|tensor|static|optimizer|jit|utils)[/\\]|^<"
)


def source_line(op: Op) -> str | None:
    """As in `model.py:12: x = self.fc(x)`: the innermost frame outside Paddle, if the file has call stacks."""
    stack = op.attr(CALL_STACK)
    return _innermost(stack) if isinstance(stack, tuple) and all(isinstance(entry, str) for entry in stack) else None


def without_stack(op: Op) -> Op:
    return op.replace(attrs={name: attr for name, attr in op.attrs.items() if name != CALL_STACK})


@lru_cache(maxsize=4096)
def _innermost(stack: tuple[str, ...]) -> str | None:
    lines = [line for entry in stack for line in entry.splitlines()]
    frames = []
    for line, following in zip(lines, [*lines[1:], ""]):
        if match := _FRAME.match(line):
            code = "" if _FRAME.match(following) else following.strip()
            frames.append((match[1], f"{match[1]}:{match[2]}{f': {code}' if code else ''}"))
    if frames and frames[0][0].endswith("framework.py"):  # Paddle 1.x lists the innermost frame first
        frames.reverse()
    own = [text for path, text in frames if not _LIBRARY.search(path)]
    return own[-1] if own else None

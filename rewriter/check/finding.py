"""What `check` reports."""

from typing import Literal, NamedTuple

from ..ir import Op

Rule = Literal[
    "structure", "dtype", "kernel", "shape", "layout", "collective", "gradient", "state", "manifest", "schedule"
]


class Diagnostic(NamedTuple):
    """Something wrong in one program. The message completes a sentence whose subject is the op."""

    rule: Rule
    op: Op | None
    message: str
    severity: Literal["error", "warning"] = "error"


class Finding(NamedTuple):
    """A diagnostic, and every rank that has it."""

    diagnostic: Diagnostic
    program: str
    ranks: list[int]

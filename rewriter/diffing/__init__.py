"""What differs between two programs, and ops and variables as text."""

from meshpass.diffing.comparison import compare
from meshpass.diffing.op_text import Edit, op_text
from meshpass.diffing.result import Cause, Change, Diff, Kind, Tally, VariableChange
from meshpass.diffing.text import printable
from meshpass.diffing.variable_text import variable_text

__all__ = [
    "Cause",
    "Change",
    "Diff",
    "Edit",
    "Kind",
    "Tally",
    "VariableChange",
    "compare",
    "op_text",
    "printable",
    "variable_text",
]

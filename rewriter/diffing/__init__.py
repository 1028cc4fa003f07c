"""What differs between two programs, and ops and variables as text."""

from .attributes import role_name
from .comparison import compare
from .op_text import FieldChange, op_pieces, op_text
from .result import CHANGE_KINDS, Cause, Change, Diff, Kind, Tally, VariableChange
from .variable_text import facts, variable_text

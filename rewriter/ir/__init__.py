"""Programs as plain Python values, free of protobuf. Nothing here is changed after it is made."""

from .attrs import Attr, AttrKind
from .layout import Layout, Mapping
from .mesh import BATCH_AXIS, Mesh, ProcessGroup, RankMask
from .op import NO_VARIABLE, Op, Origin, Role, Slots, make_op
from .program import Block, Program
from .variable import FLOATS, HALF, DType, Shape, Var, VarKind, dtype_name

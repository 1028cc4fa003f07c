"""Programs as plain Python values, free of protobuf. Nothing here is changed after it is made."""

from meshpass.ir.attrs import Attr, AttrKind
from meshpass.ir.mesh import Guard, Mesh, Span
from meshpass.ir.op import Op, Origin, Role, make_op
from meshpass.ir.program import Block, Program
from meshpass.ir.variable import DType, Mapping, Shape, Var, VarKind

__all__ = [
    "Attr",
    "AttrKind",
    "Block",
    "DType",
    "Guard",
    "Mapping",
    "Mesh",
    "Op",
    "Origin",
    "Program",
    "Role",
    "Shape",
    "Span",
    "Var",
    "VarKind",
    "make_op",
]

"""The mesh, the layouts and the identities, as attributes in the files."""

from collections import defaultdict
from dataclasses import replace
from functools import cache, lru_cache
from itertools import repeat

from ..analysis.batch import batch_dimensions
from ..errors import MeshpassError
from ..ir import Attr, AttrKind, Layout, Mapping, Mesh, Op, Program, Var
from ..ir.attrs import (
    DIMS_MAPPING,
    GRADIENT_OF,
    MESH_AXES,
    MESH_SHAPE,
    OPERAND_MAPPINGS,
    PARTIAL_AXES,
    PASS,
    SECTIONS,
    SLICES,
    STANDS_FOR,
    make_attr,
)
from ..ir.job import Job
from ..ir.layout import CONTIGUOUS, Sections, all_sections, axes_of, format_sections, parse_sections, split_along
from ..ir.mesh import BATCH_AXIS, SLICE_AXIS
from ..ir.shards import Sharding, sharding_of
from ..ir.variable import Identity


class FormattedMappings(dict[str, str]):
    """Each annotated variable's mapping, as an op's attribute gives it."""

    def __init__(self, variables: dict[str, Var]) -> None:
        self._variables = variables

    def __missing__(self, name: str) -> str:
        var = self._variables.get(name)
        self[name] = "" if var is None else _formatted(var.attr(DIMS_MAPPING, (-1,) * len(var.shape)))
        return self[name]


@lru_cache(maxsize=1024)
def _formatted(numbers: tuple[int, ...]) -> str:
    return ",".join(map(str, numbers))


def write_annotations(job: Job) -> Job:
    """Annotate what passes inserted, or everything if the job is annotated."""
    batch = batch_dimensions(job.main) if BATCH_AXIS in job.mesh.axes else {}
    return replace(job, main=_annotated(job.main, job, batch), startup=_annotated(job.startup, job, {}))


def axis_numbers(mesh: Mesh) -> dict[str, int]:
    numbers = {axis: index for index, axis in enumerate(mesh.axes)}
    return numbers | ({SLICE_AXIS: numbers[BATCH_AXIS]} if BATCH_AXIS in numbers else {})


def _annotated(program: Program, job: Job, batch: dict[str, int]) -> Program:
    mesh = job.mesh
    number = axis_numbers(mesh)
    shared = {MESH_SHAPE: make_attr(MESH_SHAPE, mesh.shape), MESH_AXES: make_attr(MESH_AXES, ",".join(mesh.axes))}

    @cache
    def numbered(mapping: Mapping, rank: int, batch_dim: int | None) -> tuple[dict[str, Attr], str]:
        axes = axes_of(mapping or [None] * rank)
        if (
            batch_dim is not None
            and batch_dim < len(axes)
            and not {BATCH_AXIS, SLICE_AXIS} & {*axes}
            and axes[batch_dim] is None
        ):
            axes[batch_dim] = BATCH_AXIS
        numbers = tuple(-1 if axis is None else number[axis] for axis in axes)
        marks = {**shared, DIMS_MAPPING: make_attr(DIMS_MAPPING, numbers)}
        if sections := all_sections(mapping):
            marks[SECTIONS] = make_attr(SECTIONS, format_sections(sections))
        if job.plan.zero is not None and SLICE_AXIS in mapping:
            marks[SLICES] = make_attr(SLICES, job.plan.zero.degree)
        return marks, _formatted(numbers)

    blocks = []
    for block in program.blocks:
        # Sorted, as Paddle keeps them, so that the order does not depend on how many commands made the job.
        variables, formatted = {name: block.vars[name] for name in sorted(block.vars)}, defaultdict[str, str](str)
        if block.index:  # its ops also name the variables around it
            visible = program.visible(block.index)
            for name in filter(visible.__contains__, {name for op in block.ops for name in op.reads + op.writes}):
                formatted[name] = numbered(visible[name].layout.dims, len(visible[name].shape), batch.get(name))[1]
        for name, var in block.vars.items():
            marks, formatted[name] = numbered(var.layout.dims, len(var.shape), batch.get(name))
            if not ((inserted := PASS in var.attrs) or job.plan.annotated or SLICES in marks):
                continue
            if var.layout.partial:
                axes = sorted({number[group.axis] for group in var.layout.partial})
                marks = marks | {PARTIAL_AXES: make_attr(PARTIAL_AXES, axes)}
            identity = _identity_attrs(var.identity) if inserted else {}
            variables[name] = var.replace(attrs={**var.attrs, **marks, **identity})
            if SECTIONS not in marks:  # an earlier annotation may have had some
                variables[name].attrs.pop(SECTIONS, None)
        ops = [
            with_operand_mappings(op, formatted, shared) if job.plan.annotated or PASS in op.attrs else op
            for op in block.ops
        ]
        blocks.append(replace(block, vars=variables, ops=tuple(ops)))
    return Program(tuple(blocks), program.extra)


@lru_cache(maxsize=1 << 14)
def _identity_attrs(identity: Identity) -> dict[str, Attr]:
    """The first is always there, so that a reader does not take the variable for one of an older job."""
    attrs = {STANDS_FOR: Attr(STANDS_FOR, AttrKind.STRING, identity.stands_for or "")}
    if identity.gradient_of is not None:
        attrs[GRADIENT_OF] = Attr(GRADIENT_OF, AttrKind.STRING, identity.gradient_of)
    return attrs


def with_operand_mappings(op: Op, formatted: dict[str, str], more: dict[str, Attr] | None = None) -> Op:
    sides = op.inputs, op.outputs
    entries = tuple([f"{slot}={formatted[name]}" for slots in sides for slot in sorted(slots) for name in slots[slot]])
    return op.marked({**(more or {}), OPERAND_MAPPINGS: make_attr(OPERAND_MAPPINGS, entries, AttrKind.STRINGS)})


def read_annotations(job: Job) -> Job:
    """Take the mesh and the mappings from the variables. Those on ops follow from them."""
    marked = [var for block in job.main.blocks for var in block.vars.values() if MESH_SHAPE in var.attrs]
    meshes = {mesh_of(var): var for var in marked}
    if len(meshes) > 1:
        first, second, *_ = meshes.values()
        raise MeshpassError(f"{first.name} and {second.name} are annotated with different meshes")
    mesh = next(iter(meshes), Mesh())
    if not mesh.axes:
        return job
    main, startup = (_with_mappings(program, mesh) for program in (job.main, job.startup))
    plan = replace(job.plan, mesh=mesh, annotated=any(not var.inserted for var in marked))
    return replace(job, main=main, startup=startup, plan=plan)


def mesh_of(var: Var) -> Mesh:
    axes, shape = tuple(filter(None, str(var.attr(MESH_AXES, "")).split(","))), var.attr(MESH_SHAPE)
    if (
        not isinstance(shape, tuple)
        or len(set(axes)) != len(shape)
        or len(axes) != len(shape)
        or min(shape, default=1) < 1
    ):
        raise MeshpassError(f"{var.name} is annotated with an invalid mesh: axes {list(axes)}, shape {shape}")
    return Mesh(axes, shape)


def with_mapping(var: Var, mesh: Mesh) -> Var:
    numbers = var.attr(DIMS_MAPPING)
    if numbers is None:
        return var
    if not (
        isinstance(numbers, tuple)
        and len(numbers) == len(var.shape)
        and all(-1 <= number < len(mesh.axes) for number in numbers)
    ):
        raise MeshpassError(
            f"{var.name} has the shape {list(var.shape)} and the mesh {mesh}, "
            f"which its dims_mapping {list(numbers) if isinstance(numbers, tuple) else numbers} does not fit"
        )
    each = zip(numbers, annotated_sections(var) or repeat(CONTIGUOUS))
    return var.laid_out(Layout(tuple(split_along(mesh.axes[n], sizes) if n >= 0 else None for n, sizes in each)))


def annotated_sections(var: Var) -> list[Sections]:
    """For each dimension, unless all shards are contiguous."""
    if SECTIONS not in var.attrs:
        return []
    sections = list(filter(None, map(parse_sections, entries := str(var.attr(SECTIONS)).split(","))))
    if not len(sections) == len(entries) == len(var.shape):
        raise MeshpassError(f"{var.name} has the shape {list(var.shape)}, which its sections {entries} do not fit")
    return sections


def annotated_sharding(mesh: Mesh, var: Var | None) -> Sharding:
    """Where the ranks' values of a variable of a written job lie in the whole tensor."""
    if var is None:
        return ()
    numbers = [number if 0 <= number < len(mesh.axes) else -1 for number in var.attr(DIMS_MAPPING, ())]
    return sharding_of(mesh, numbers, annotated_sections(var), var.attr(SLICES))


def _with_mappings(program: Program, mesh: Mesh) -> Program:
    blocks = (replace(b, vars={name: with_mapping(var, mesh) for name, var in b.vars.items()}) for b in program.blocks)
    return Program(tuple(blocks), program.extra)

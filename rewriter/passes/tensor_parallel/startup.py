"""Startup makes each tensor as the serial program does, and keeps this rank's slice."""

from meshpass.analysis.dataflow import flow_of
from meshpass.analysis.layouts import whole
from meshpass.analysis.propagation import Layout
from meshpass.analysis.randomness import drawn_values
from meshpass.ir import Guard, Role, build
from meshpass.ir.edit import Edit
from meshpass.passes.tensor_parallel.reshard import Resharder, part_of


def slice_startup(edit: Edit, layout: Layout) -> None:
    startup, mesh = edit.startup, edit.job.mesh
    flow = flow_of(startup.program)
    drawn = drawn_values(flow)
    renames: dict[str, str] = {}
    missing = []
    for name, mapping in layout.mappings.items():
        if not any(mapping) or not layout.vars[name].persistable:
            continue
        var = startup.vars.get(name, layout.vars[name]).replace(shape=layout.vars[name].shape)
        writers = flow.writers(name)
        part = part_of(var, mapping, mesh)
        if name in startup.vars:
            startup.declare(part)
        if not writers:
            missing.append(name)
        elif [op.type for op in writers] == ["fill_constant"] and not writers[0].reads and not flow.readers(name):
            startup.change(writers[0], writers[0].with_attrs({"shape": part.shape}), "fills this rank's part")
        else:
            full = startup.temporary(f"{name}.whole", var, mapping=whole(var))
            renames[name] = full.name
            spans = [mesh.span(axis) for axis in mapping if axis is not None and name in drawn]
            shared = [build.broadcast(full.name, Guard(span, 0), Role.FORWARD) for span in spans]
            startup.after(writers[-1], shared, "all slices come from one draw")
            sliced = Resharder(startup, mesh, var, full, Role.FORWARD).to(mapping, target=part)
            startup.after(writers[-1], sliced, "keep this rank's slice")
    for op in flow.ops:
        if not renames.keys().isdisjoint(op.reads + op.writes):
            startup.change(op, op.renamed(renames, renames), "makes the whole tensor")
    if missing:
        others = f" and {len(missing) - 1} more split tensors" if len(missing) > 1 else ""
        edit.note(f"startup does not make {missing[0]}{others}: load each rank's slice")

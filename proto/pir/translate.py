"""From a JSON program to a ProgramDesc program."""

from meshpass.errors import MeshpassError
from meshpass.ir import AttrKind, Block, Op, Program, Var
from meshpass.ir.attrs import make_attr

from .backward import recover_step
from .constants import FOLDED
from .decompose import decompose
from .graph import Graph, PirOp, Value, parse_graph, version_problem
from .inference import inference_ops
from .names import GRAD, name_values
from .ops import XSHAPE, forward_op, gradient_op
from .row import GRADIENT
from .state import FETCH, bind_state
from .table import OPTIMIZERS, translation_of

_CONTROL_FLOW = ("if", "while", "pylayer")
_MOST_SHOWN = 30
_NEVER_SAVED = "__non_persistable"  # ends the name of a parameter that paddle.jit.save leaves out of the weights file


def translate_json(data: bytes) -> Program:
    graph = parse_graph(data)
    bind_state(graph)
    decompose(graph)
    # Ops are tried before the step is recovered, so that one message can name all that a user would have to change.
    problems = [problem for node in graph.nodes if (problem := _problem(node))]
    if problems or version_problem(graph):
        raise _refusal(graph, problems)
    recover_step(graph)
    name_values(graph)
    ops = _without_folded(_translated(graph))
    fetches = [node.reads[0].name for node in graph.nodes if node.type == FETCH]
    variables = _variables(graph, ops, is_served=bool(fetches))
    listed = inference_ops(variables, ops, fetches) if fetches else ops.values()
    return Program((Block(0, -1, variables, tuple(listed)),))


def _problem(node: PirOp) -> str | None:
    if node.type.endswith(GRADIENT):
        row = translation_of(node.type.removesuffix(GRADIENT) + "_")
        return node.type if row is None or row.saved is None else None
    if (row := translation_of(node.type)) is None:
        return None if node.type == FETCH else node.type + " (control flow)" * (node.type in _CONTROL_FLOW)
    try:
        forward_op(node, row)
    except MeshpassError as error:
        return f"{node.type} with {error}"
    return None


def _refusal(graph: Graph, problems: list[str]) -> MeshpassError:
    parts = [f"{version}. Save it with Paddle 3.0 to 3.3"] if (version := version_problem(graph)) else []
    if problems:
        parts.append(
            f"meshpass cannot translate these ops of Paddle 3: {listed_once(problems)}. "
            "Write the model without them, or export it with Paddle 2.6"
        )
    return MeshpassError(". Also, ".join(parts))


def listed_once(problems: list[str]) -> str:
    distinct = sorted(set(problems))
    more = [f"and {len(distinct) - _MOST_SHOWN} more"] if len(distinct) > _MOST_SHOWN else []
    return "; ".join(distinct[:_MOST_SHOWN] + more)


def _translated(graph: Graph) -> dict[PirOp, Op]:
    ops: dict[PirOp, Op] = {}
    for node in graph.nodes:
        if (row := translation_of((node.forward or node).type)) is None:
            continue
        op = gradient_op(node, node.forward, row, ops[node.forward]) if node.forward else forward_op(node, row)
        marks = [make_attr("op_role", node.role)]
        if layer := (node.forward or node).layer:
            marks.append(make_attr("op_namescope", "/" + layer.replace(".", "/")))
        if pairs := _parameters_and_gradients(node, op):
            marks.append(make_attr("op_role_var", pairs, AttrKind.STRINGS))
        ops[node] = op.replace(attrs=op.attrs | {mark.name: mark for mark in marks})
    return ops


def _parameters_and_gradients(node: PirOp, op: Op) -> list[str]:
    if node.type in OPTIMIZERS:
        return [name for pair in zip(op.inputs.get("Param", ()), op.inputs.get("Grad", ())) for name in pair]
    pairs = [(value.gradient_of, value) for value in node.writes if value.gradient_of]
    whole = [(of.name, value.name) for of, value in pairs if of.is_parameter and value.name == of.name + GRAD]
    return [name for pair in whole for name in pair]


def _without_folded(ops: dict[PirOp, Op]) -> dict[PirOp, Op]:
    """Drops the constants and the stacked shapes that have become attributes and lists."""
    read: set[str] = set()
    kept = {}
    for node, op in reversed(ops.items()):
        if node.type not in FOLDED or not read.isdisjoint(op.writes) or any(value.is_kept for value in node.writes):
            kept[node] = op
            read.update(op.reads)
    return dict(reversed(kept.items()))


def _variables(graph: Graph, ops: dict[PirOp, Op], is_served: bool) -> dict[str, Var]:
    variables: dict[str, Var] = {}
    read = {name for op in ops.values() for name in op.reads}
    for value in graph.inputs:
        if value.name in read or not value.name.endswith(_NEVER_SAVED) or (is_served and value.is_saved):
            _declare(variables, value, is_feed=not value.persistable)
    for node, op in ops.items():
        for value in node.writes:
            _declare(variables, value)
        if (name := op.output(XSHAPE)) and node.reads:
            variables.setdefault(name, Var(name, node.reads[0].dtype, (0, *node.reads[0].shape)))
    return variables


def _declare(variables: dict[str, Var], value: Value, is_feed: bool = False) -> None:
    if value.dtype is None or not value.name:
        raise MeshpassError(
            f"the input {value.name!r} has no name, or is no dense tensor of a dtype that Paddle 2.6 has"
        )
    var = Var(value.name, value.dtype, value.shape, value.persistable, is_parameter=value.is_parameter, is_feed=is_feed)
    if variables.setdefault(value.name, var).dtype != var.dtype:
        raise MeshpassError(f"two values of different dtypes have the name {value.name!r}")

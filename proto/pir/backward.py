"""What JSON leaves out of a training step: the loss, each op's role, and the value that each gradient belongs to."""

from collections import Counter

from meshpass.errors import MeshpassError
from meshpass.ir import Role

from .constants import constant_of
from .graph import Graph, PirOp, Value
from .row import GRADIENT
from .state import FETCH
from .table import OPTIMIZERS, translation_of

_WAY_OUT = "meshpass reads one backward pass, as optimizer.minimize builds it, with no gradient hooks"


def recover_step(graph: Graph) -> None:
    nodes = graph.nodes
    first = next((i for i, node in enumerate(nodes) if node.type.endswith(GRADIENT) or node.type in OPTIMIZERS), None)
    if first is None:
        return
    start = next((i for i in reversed(range(first)) if _filled_like(nodes[i], 1)), None)
    if start is None or (loss := nodes[start].reads[0]).maker is None:
        raise MeshpassError(f"cannot find the loss from which {nodes[first].type} starts. {_WAY_OUT}")
    loss.maker.role = Role.LOSS
    _mark_seed(nodes[start], loss)
    summands: Counter[PirOp] = Counter()
    for node in nodes[start + 1 :]:
        if node.type.endswith(GRADIENT):
            _link_gradient_op(node)
        elif any(value.gradient_of for value in node.reads):
            _link_ordinary_op(node, summands)
    _mark_update(nodes[start + 1 :])
    in_model = {value for node in nodes[:start] for value in node.reads}
    in_update = {value for node in nodes[start:] for value in node.reads}
    for value in graph.inputs:  # Paddle declares a scheduled learning rate as a parameter
        value.is_parameter &= value in in_model or value not in in_update


def _filled_like(node: PirOp, number: int) -> bool:
    well_formed = node.type == "full_like" and len(node.reads) == 2 and len(node.writes) == 1
    return well_formed and constant_of(node.reads[1]) == (number,)


def _mark_seed(node: PirOp, loss: Value) -> None:
    node.role, node.writes[0].gradient_of = Role.BACKWARD | Role.LOSS, loss
    if -1 not in loss.shape:  # then the seed need not wait for the loss
        node.type, node.operands, node.attrs = "full", [], {"shape": loss.shape, "value": 1.0, "dtype": None}


def _forward_op(node: PirOp) -> PirOp | None:
    """The op that made the value whose gradient the node reads."""
    owners = [value.gradient_of for value in node.reads if value.gradient_of]
    owners += [owner for value in reversed(node.reads) if (owner := _zeros_like(value))]
    return owners[0].maker if owners else None


def _zeros_like(value: Value) -> Value | None:
    return value.maker.reads[0] if value.maker and _filled_like(value.maker, 0) else None


def _claim_zeros(node: PirOp, forward: PirOp) -> None:
    """A result that nothing uses has zeros as its gradient."""
    for value in node.reads:
        owner = _zeros_like(value)
        if owner is not None and owner.maker is forward and value not in forward.reads:
            value.gradient_of = owner


def _link_gradient_op(node: PirOp) -> None:
    """The forward op will supply its operands and attributes, so they must be the same."""
    forward = _forward_op(node)
    row = translation_of(forward.type) if forward else None
    if forward is None or row is None or forward.type.removesuffix("_") + GRADIENT != node.type:
        raise MeshpassError(f"cannot tell which forward op {node.type} belongs to. {_WAY_OUT}")
    _claim_zeros(node, forward)
    own = {value.memory for value in forward.reads + forward.writes}
    for value in node.reads:
        if (value.gradient_of or value).memory not in own and constant_of(value) is None:
            raise MeshpassError(f"{node.type} reads a value that its forward op does not. {_WAY_OUT}")
    for name in node.attrs.keys() & forward.attrs.keys():
        if node.attrs[name] != forward.attrs[name]:
            raise MeshpassError(f"{node.type} and its forward op differ in the attribute {name}. {_WAY_OUT}")
    node.role, node.forward = Role.BACKWARD, forward
    operands = [forward.operands[i] for i in row.differentiated if i < len(forward.operands)]
    for gradients, values in zip(node.results, operands):
        for gradient, value in zip(gradients, values):
            if gradient.maker is node:
                gradient.gradient_of = value
    if not all(value.gradient_of for value in node.writes):
        raise MeshpassError(f"{node.type} gives the gradient of an operand that its forward op lacks")


def _link_ordinary_op(node: PirOp, summands: Counter[PirOp]) -> None:
    """It sums partial gradients, or is the gradient of an op such as scale, or belongs to the update."""
    forward = _forward_op(node)
    row = translation_of(forward.type) if forward else None
    if node.type == "add_n" and len(owners := {value.gradient_of for value in node.reads}) == 1:
        (owner,) = owners
    elif forward is not None and row is not None and row.adjoint == node.type and forward.reads:
        _claim_zeros(node, forward)
        # add_n has one such op for each operand that needs a gradient.
        wanted = [value for value in forward.operands[0] if not value.stop_gradient] or forward.reads
        owner = wanted[summands[forward] % len(wanted)]
        summands[forward] += 1
    elif node.type == FETCH or all(value.gradient_of.persistable for value in node.reads if value.gradient_of):
        return
    else:
        raise MeshpassError(f"{node.type} works on a gradient that is no parameter's. {_WAY_OUT}")
    node.role = Role.BACKWARD
    for value in node.writes:
        value.gradient_of = owner


def _mark_update(nodes: list[PirOp]) -> None:
    """The update is what follows from the gradients or writes state. Any other op takes the role of its reader."""
    updated: set[Value] = set()
    for node in nodes:
        follows = any(value.gradient_of or value in updated for value in node.reads)
        if not node.role and node.type != FETCH and (follows or any(value.persistable for value in node.writes)):
            node.role = Role.OPTIMIZE
            updated.update(node.writes)
    wanted: dict[Value, int] = {}
    for node in reversed(nodes):
        node.role = node.role or next((wanted[value] for value in node.writes if value in wanted), Role.FORWARD)
        wanted.update(dict.fromkeys(node.reads, node.role))

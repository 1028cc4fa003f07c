"""Which values are one variable: the ops that work in place, and the ops that give a value a name."""

from meshpass.errors import MeshpassError

from .graph import Graph, PirOp, Value
from .table import translation_of

_SET_PARAMETER = "builtin.set_parameter"
_NAMING = {_SET_PARAMETER: "parameter_name", "builtin.shadow_output": "output_name"}  # with the name's attribute
FETCH = "fetch"
_VIEW = "share_data_"  # its name ends as those of in-place ops do, but it writes nothing


def bind_state(graph: Graph) -> None:
    """State is updated in its one variable. A temporary that is overwritten becomes a new one, for all later reads."""
    named = {value.name: value for value in graph.inputs}
    is_startup = all(value.persistable for value in graph.inputs)
    latest: dict[Value, Value] = {}
    shared: set[Value] = set()
    nodes = []
    for node in graph.nodes:
        node.operands = [tuple(latest.get(value.memory, value) for value in values) for values in node.operands]
        if node.type in _NAMING:
            nodes += _give_name(node, named, is_startup)
            continue
        if node.type == FETCH:
            value, name = _sole_operand(node, "name")
            if not value.name and name not in named:
                value.name, named[name] = name, value
            node.results, value.is_kept = [], True
        elif node.type == _VIEW:
            shared.update(value.memory for value in node.reads + node.writes)
        elif node.type.endswith("_"):
            for old, new in _overwritten(node):
                if old.memory in shared and not old.persistable:
                    raise MeshpassError(f"{node.type} changes a tensor that shares its memory by detach(). Clone it")
                new.first_version, latest[old.memory] = old.memory, new
                if old.persistable:
                    new.name, new.persistable, new.is_kept = old.name, True, True
        nodes.append(node)
    graph.nodes = nodes


def _overwritten(node: PirOp) -> list[tuple[Value, Value]]:
    row = translation_of(node.type)
    pairs = row.overwritten.items() if row else ()
    return [
        pair
        for result, operand in pairs
        if result < len(node.results) and operand < len(node.operands)
        for pair in zip(node.operands[operand], node.results[result])
    ]


def _sole_operand(node: PirOp, attr: str) -> tuple[Value, str]:
    name = node.attrs.get(attr)
    if len(node.reads) != 1 or not isinstance(name, str) or not name:
        raise MeshpassError(f"a damaged Paddle 3 program: {node.type} needs one operand and a name")
    return node.reads[0], name


def _give_name(node: PirOp, named: dict[str, Value], is_startup: bool) -> list[PirOp]:
    """A value that has a name already, or whose name is taken, is copied."""
    value, name = _sole_operand(node, _NAMING[node.type])
    if value.name == name:
        return []
    copies = []
    if value.name or name in named:
        source, value = value, Value(value.dtype, value.shape)
        copies.append(PirOp("assign", [(source,)], [(value,)]))
    value.name, value.is_kept, value.is_parameter = name, True, node.type == _SET_PARAMETER
    value.persistable = value.is_parameter or is_startup or named.get(name, value).persistable
    named.setdefault(name, value)
    return copies

"""Names for the values that have none, as in Model.Block_1.Linear_0.matmul_0."""

import re
from collections import Counter, defaultdict

from meshpass.ir import Role

from .graph import Graph, PirOp, Value
from .table import translation_of

GRAD = "@GRAD"
_CALL_NUMBER = re.compile(r"_\d+$")


def name_values(graph: Graph) -> None:
    _renumber_layers(graph.nodes)
    taken = {value.name for value in graph.inputs} | {value.name for node in graph.nodes for value in node.writes}
    counts: Counter[str] = Counter()
    gradients: dict[Value, list[Value]] = defaultdict(list)
    scopes: dict[Value, str] = {}
    for node in graph.nodes:
        scope = _scope(node, scopes)
        stem = scope + node.type.removesuffix("_")
        counts[stem] += 1
        for value, suffix in _suffixes(node):
            if value.gradient_of and not value.persistable:
                gradients[value.gradient_of].append(value)
            elif not value.name:
                value.name, scopes[value] = _unique(f"{stem}_{counts[stem] - 1}{suffix}", taken), scope
    for value, (*summands, whole) in gradients.items():
        whole.name = _unique(value.name + GRAD, taken)
        for i, summand in enumerate(summands):
            summand.name = _unique(f"{value.name}{GRAD}@RENAME@block0@{i}", taken)


def _renumber_layers(nodes: list[PirOp]) -> None:
    """Paddle numbers layers by the calls that the process has made. Here they count from 0, within their parent."""
    renamed = {"": ""}
    counts: Counter[str] = Counter()
    for node in nodes:
        path = ""
        for layer in filter(None, node.layer.split("/")):
            parent, path = path, f"{path}/{layer}"
            if path not in renamed:
                stem = f"{renamed[parent]}{_CALL_NUMBER.sub('', layer)}"
                renamed[path] = f"{stem}_{counts[stem]}."
                counts[stem] += 1
        node.layer = renamed[path]


def _scope(node: PirOp, scopes: dict[Value, str]) -> str:
    """An op of the update is named after the parameter that it works for."""
    if node.role & Role.BACKWARD:
        return "backward."
    if not node.role & Role.OPTIMIZE:
        return node.layer
    if not node.reads or node.type == "stack":
        return "update."
    value = node.reads[0].gradient_of or node.reads[0]
    return f"{value.name}." if value.persistable else scopes.get(value, "update.")


def _suffixes(node: PirOp) -> list[tuple[Value, str]]:
    """The first result has the op's name. The others add their slot, and the members of a list their position."""
    row = translation_of(node.type)
    slots = dict(enumerate(row.results if row else ()))
    return [
        (value, f".{slots.get(i, str(i)).lower()}" * (i > 0) + f".{j}" * (len(values) > 1))
        for i, values in enumerate(node.results)
        for j, value in enumerate(values)
    ]


def _unique(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name

"""A program in reading order, with its dataflow."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from ..ir import Op, Program
from ..ir.attrs import PASS

Port = tuple[str, int]  # an input slot, and a position in it


@dataclass(slots=True, eq=False)
class Node:
    op: Op
    block: int
    position: int
    depth: int
    owner: "Node | None"  # the op that runs the block
    branch: int  # which of the owner's blocks it is; without an owner, which of the blocks that no op runs
    maker: object  # the pass that inserted the op, if any


def walk(program: Program) -> list[Node]:
    """Every op once. A sub-block follows the first op that runs it; blocks that no op runs come last."""
    nodes: list[Node] = []
    unvisited = set(range(len(program.blocks)))
    waiting: list[Node] = []

    def enter(block: int, owner: Node | None, branch: int) -> None:
        unvisited.remove(block)
        depth = owner.depth + 1 if owner else 0
        ops = enumerate(program.blocks[block].ops)
        waiting.extend(reversed([Node(op, block, at, depth, owner, branch, op.attr(PASS)) for at, op in ops]))

    roots = (block for block in range(len(program.blocks)) if block in unvisited)
    for number, root in enumerate(roots):
        enter(root, None, number)
        while waiting:
            node = waiting.pop()
            nodes.append(node)
            if node.op.blocks:
                for branch, block in reversed(list(enumerate(node.op.blocks))):
                    if block in unvisited:
                        enter(block, node, branch)
    return nodes


class Outline:
    """One side of a comparison."""

    def __init__(self, program: Program) -> None:
        self.nodes = walk(program)
        self.vars = [var for block in program.blocks for var in block.vars.values()]
        # Checkpoints and feeds are found by name, so these names mean something. All others are temporaries.
        self.fixed = {var.name for var in self.vars if var.persistable or var.is_feed}
        self.inserted = {var.name for var in self.vars if PASS in var.attrs}
        self.used = set[str]().union(*[op.reads + op.writes for op in program.all_ops()])
        self.names = self.used.union(*[block.vars for block in program.blocks])

    @cached_property
    def producers(self) -> dict[Node, dict[Port, Node]]:
        """For each op, the last writer of each of its inputs."""
        found = {}
        writer: dict[str, Node] = {}
        for node in self.nodes:
            found[node] = {
                (slot, position): writer[name]
                for slot, names in node.op.inputs.items()
                for position, name in enumerate(names)
                if name in writer
            }
            writer.update(dict.fromkeys(node.op.writes, node))
        return found

    @cached_property
    def consumers(self) -> dict[Node, list[tuple[Port, Node]]]:
        found = defaultdict(list)
        for node, inputs in self.producers.items():
            for port, producer in inputs.items():
                found[producer].append((port, node))
        return found

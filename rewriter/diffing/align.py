"""Finds which op of one program is which op of the other.

Each round gives the ops that are still single a key, and pairs equal keys. The surest evidence goes first. That is
the names of temporaries, unless the structure shows that they were renumbered.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from ..ir import AttrKind, Op
from .attributes import counts
from .outline import Node, Outline

Keys = dict[Node, Hashable]
Pairs = list[tuple[Node, Node]]
_NAMING_KINDS = (AttrKind.STRING, AttrKind.STRINGS, AttrKind.VAR, AttrKind.VARS)


class Alignment(NamedTuple):
    partners: dict[Node, Node]  # both ways
    renumbered: bool  # whether one name may stand for different temporaries on the two sides


def align(old: Outline, new: Outline, derived: bool = False) -> Alignment:
    """With `derived`, passes made `new` from `old` in this process, so each op knows the one that it came from."""
    matcher = _Matcher(old, new)
    if derived:
        originals = {node.op.source or node.op: node for node in old.nodes}
        matcher.join((was, node) for node in new.nodes if (was := originals.get(node.op.source or node.op)))
        if not matcher.unfinished():
            return Alignment(matcher.partners, renumbered=False)

    numbers: dict[Hashable, int] = {}
    old_history, new_history = _histories(old, numbers), _histories(new, numbers)
    in_order = list(zip(old.nodes, new.nodes))
    same_flow = list(old_history.values()) == list(new_history.values())
    if same_flow and all(a.op.attrs == b.op.attrs or _settings(a.op) == _settings(b.op) for a, b in in_order):
        matcher.join(in_order)
        return Alignment(matcher.partners, renumbered=True)

    landmarks = _unique_pairs(old_history, new_history) + _unique_pairs(_fixed_names(old), _fixed_names(new))
    renumbered = any(matcher.contradicts_names(a.op, b.op) for a, b in landmarks)
    if not renumbered:
        matcher.by_names()
    matcher.join(landmarks)
    matcher.by_dataflow()
    matcher.by_neighbour(lambda node: (node.op.type, _settings(node.op)))
    matcher.by_key(lambda node: old_history[node] if node in old_history else new_history[node])
    if renumbered:
        matcher.by_names()
    matcher.by_neighbour(lambda node: node.op.type)
    matcher.by_neighbour(matcher.sources)
    matcher.by_neighbour(matcher.uses)
    return Alignment(matcher.partners, renumbered)


class _Matcher:
    def __init__(self, old: Outline, new: Outline) -> None:
        self.old, self.new = old, new
        self.common = old.names & new.names
        self.partners: dict[Node, Node] = {}
        self.unexplored: deque[tuple[Node, Node]] = deque()
        # An op can only pair with one that the same pass made. Most inserted ops drop out here.
        makers = {node.maker for node in old.nodes} & {node.maker for node in new.nodes}
        self.single = [[node for node in side.nodes if node.maker in makers] for side in (old, new)]

    def join(self, pairs: Iterable[tuple[Node, Node]]) -> None:
        for a, b in pairs:
            if a not in self.partners and b not in self.partners and a.maker == b.maker and not self._apart(a, b):
                self.partners[a], self.partners[b] = b, a
                self.unexplored.append((a, b))

    def _apart(self, a: Node, b: Node) -> bool:
        """Whether they update different state that both sides know, as the optimizer ops of two owners do."""
        if a.op.writes == b.op.writes:
            return False
        ours, theirs = (side.fixed.intersection(node.op.writes) for side, node in ((self.old, a), (self.new, b)))
        stems = [{self.stem(name) for name in names} & self.common for names in (ours, theirs)]
        return all(stems) and stems[0].isdisjoint(stems[1])

    def unfinished(self) -> bool:
        self.single = [[node for node in side if node not in self.partners] for side in self.single]
        return all(self.single)

    def by_key(self, key: Callable[[Node], Hashable]) -> None:
        """Ops with equal keys pair in their order. None is no key."""
        if not self.unfinished():
            return
        waiting: dict[Hashable, list[Node]] = defaultdict(list)
        for node in reversed(self.single[0]):
            if (found := key(node)) is not None:
                waiting[node.maker, found].append(node)
        queues = ((waiting.get((node.maker, key(node))), node) for node in self.single[1])
        self.join((queue.pop(), node) for queue, node in queues if queue)

    def by_names(self) -> None:
        def written(node: Node) -> Hashable:
            return frozenset(map(self.stem, node.op.writes)) or None

        self.by_key(lambda node: (node.op.type, node.op.reads, node.op.writes) if node.op.writes else None)
        self.by_key(lambda node: (node.op.type, written(node), frozenset(map(self.stem, node.op.reads))))
        self.by_key(lambda node: (node.op.type, written(node)) if node.op.writes else None)
        self.by_key(written)

    def by_dataflow(self) -> None:
        """Spreads from each pair to the ops that feed it, and to those that it feeds."""
        if not self.unfinished():
            return
        while self.unexplored:
            a, b = self.unexplored.popleft()
            theirs = self.new.producers[b]
            feeding = ((node, theirs.get(port)) for port, node in self.old.producers[a].items())
            self.join((x, y) for x, y in feeding if y and x.op.type == y.op.type)
            self.join(_unique_pairs(self._single_readers(self.old, a), self._single_readers(self.new, b)))

    def by_neighbour(self, key: Callable[[Node], Hashable]) -> None:
        """Ops with equal keys that follow the same pair."""
        if not self.unfinished():
            return
        follows: dict[Node, Node | None] = {}
        for side in (self.old, self.new):
            last = None
            for node in side.nodes:
                if node in self.partners:
                    last = node if side is self.old else self.partners[node]
                follows[node] = last
        self.by_key(lambda node: None if (found := key(node)) is None else (follows[node], found))
        self.by_dataflow()

    def sources(self, node: Node) -> Hashable:
        """What an op reads, in terms that both sides share."""
        if node in self.old.producers:
            feeding = frozenset(self.old.producers[node].values())
        else:
            feeding = frozenset(self.partners.get(other, other) for other in self.new.producers[node].values())
        fixed = frozenset(self.old.fixed.intersection(node.op.reads))
        return (feeding, fixed) if feeding or fixed else None

    def uses(self, node: Node) -> Hashable:
        """Where an op's results go, in terms that both sides share."""
        if node in self.old.consumers:
            return frozenset(self.old.consumers[node])
        readers = self.new.consumers.get(node, ())
        return frozenset((port, self.partners.get(reader, reader)) for port, reader in readers) or None

    def stem(self, name: str) -> str:
        """`x` for a name such as `x.float16` that only one side has."""
        stem = name
        while stem and stem not in self.common:
            stem = stem.rpartition(".")[0]
        return stem or name

    def contradicts_names(self, a: Op, b: Op) -> bool:
        """Whether going by names would pair one of these two with some other op."""
        return any(
            x != y and self.stem(x) != self.stem(y) and (x in self.common or y in self.common)
            for slot, names in a.outputs.items()
            for x, y in zip(names, b.outputs.get(slot, ()))
        )

    def _single_readers(self, side: Outline, node: Node) -> Keys:
        readers = side.consumers.get(node, ())
        return {reader: (reader.maker, reader.op.type, port) for port, reader in readers if reader not in self.partners}


def _histories(side: Outline, numbers: dict[Hashable, int]) -> Keys:
    """A number for each op that stands for all the computation up to it, whatever the temporaries are called."""
    histories: Keys = {}
    values: dict[str, Hashable] = {name: name for name in side.fixed}
    for node in side.nodes:
        op = node.op
        key = (op.type, node.maker, tuple(map(values.get, op.reads)), frozenset(side.fixed.intersection(op.writes)))
        histories[node] = number = numbers.setdefault(key, len(numbers))
        for position, name in enumerate(op.writes):
            values[name] = (number, position)
    return histories


def _fixed_names(side: Outline) -> Keys:
    """For the ops that touch parameters, state or feeds: which ones."""
    touched = ((node, side.fixed.intersection(node.op.reads + node.op.writes)) for node in side.nodes)
    return {node: (node.op.type, node.maker, frozenset(names)) for node, names in touched if names}


def _settings(op: Op) -> Hashable:
    """The attributes, less those that could name a temporary. As text, since NaN equals nothing."""
    kept = (attr for attr in op.attrs.values() if attr.kind not in _NAMING_KINDS and counts(attr))
    return frozenset([(attr.name, repr(attr.value)) for attr in kept])


def _unique_pairs(old: Keys, new: Keys) -> Pairs:
    """The ops whose key occurs exactly once on each side."""
    ours, theirs = _only_holders(old), _only_holders(new)
    return [(node, other) for key, node in ours.items() if node and (other := theirs.get(key))]


def _only_holders(keys: Keys) -> dict[Hashable, Node | None]:
    holders: dict[Hashable, Node | None] = {}
    for node, key in keys.items():
        holders[key] = None if key in holders else node
    return holders

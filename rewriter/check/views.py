"""What the manifest says of each rank, without the rank's number. Ranks with equal views are checked as one."""

from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from ..ir.manifest import Manifest


class Membership(NamedTuple):
    """A rank's group in one ring."""

    positions: tuple[frozenset[int], ...]  # of the group's members, along each axis of the mesh
    root: int | None  # the rank's place in the group, if that is the root of some reduction


class RankView(NamedTuple):
    stage: int
    keeps: frozenset[str]  # the entries of the manifest's state
    rings: tuple[tuple[int, Membership], ...]


class Views:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._keeps: dict[int, list[str]] = defaultdict(list)
        self._rings: dict[int, list[tuple[int, Membership]]] = defaultdict(list)
        for name, entry in manifest.state.items():
            for rank in entry.ranks:
                self._keeps[rank].append(name)
        axes = [manifest.mesh.group(axis) for axis in manifest.mesh.axes]
        for ring, groups in manifest.rings.items():
            for group in groups:
                positions = tuple(frozenset(map(axis.position, group)) for axis in axes)
                for place, rank in enumerate(group):
                    self._rings[rank].append((ring, Membership(positions, place)))

    def of(self, rank: int, roots: Container[int | None]) -> RankView:
        """`roots` are those of the reductions in the rank's program."""
        rings = [
            (ring, own if own.root in roots else Membership(own.positions, None)) for ring, own in self._rings[rank]
        ]
        return RankView(self._manifest.stage_of(rank), frozenset(self._keeps[rank]), tuple(rings))

"""The costs of two sides, with their feeds at one size."""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from meshpass.analysis.interface import feed_names
from meshpass.costs import Costs
from meshpass.files.load import Ranks
from meshpass.ir import Program, Shape
from meshpass.ir.manifest import Manifest
from meshpass.text import elided

Shapes = Mapping[str, Shape]  # by feed


class Measured(NamedTuple):
    before: Costs
    after: Costs
    as_declared: tuple[Costs, Costs]  # with no size taken from the other side
    filled: Shapes  # the feeds whose open sizes one side took from the other
    unlike: str | None  # why the figures that depend on sizes cannot be compared

    def notes(self) -> list[str]:
        if self.unlike:
            return [f"no change in per cent is given for costs that depend on sizes, since {self.unlike}"]
        return [f"both sides are measured with {_shapes_text(self.filled)}"] if self.filled else []


def _shapes_text(shapes: Shapes) -> str:
    return elided([f"{name} {list(shape)}" for name, shape in shapes.items()])


def measure_both(
    sides: tuple[Ranks, Ranks],
    only: tuple[int | None, int | None],
    measure: Callable[[Ranks, int | None], Costs],
    *,
    keep_second: bool = False,
) -> Measured:
    """A size that one side leaves open is taken from the other. With `keep_second`, only the first side takes any."""
    own = [_feeds(side, rank) for side, rank in zip(sides, only)]
    shared = [name for name in own[0] if name in own[1]]
    declared, costs, used, filled = [], [], [], dict[str, Shape]()
    for index, (side, feeds, others) in enumerate(zip(sides, own, reversed(own))):
        # What a pipeline's stages send each other is sized by the batch, not by the feeds.
        takes = not side.manifest.stages and not (keep_second and index == 1)
        new = {name: shape for name in shared if takes and (shape := _filled(feeds[name], others[name])) != feeds[name]}
        declared.append(measure(side, only[index]))
        costs.append(measure(_Resized(side, new), only[index]) if new else declared[-1])
        used.append({name: _at_batch(new.get(name, feeds[name]), costs[-1].batch) for name in shared})
        filled |= {name: used[-1][name] for name in new}
    before, after = costs
    unlike = None
    if name := next((name for name in shared if used[0][name] != used[1][name]), None):
        unlike = f"{name} is {list(used[0][name])} before and {list(used[1][name])} after"
    elif bool(before.unknown) != bool(after.unknown):
        side_name = "first" if before.unknown else "second"
        unlike = f"the {side_name} side leaves the size of {(before.unknown or after.unknown)[0]} open"
    return Measured(before, after, (declared[0], declared[1]), filled, unlike)


def _feeds(side: Ranks, only: int | None) -> Shapes:
    """Each stage of a pipeline has only the feeds that it reads."""
    ranks = range(side.mesh.ranks) if only is None else [only]
    firsts = {side.manifest.stage_of(rank): rank for rank in reversed(ranks)}
    mains = [side.programs(rank)["main"] for rank in sorted(firsts.values())]
    return {name: main.vars[name].shape for main in mains for name in feed_names(main) if name in main.vars}


def _filled(shape: Shape, other: Shape) -> Shape:
    return tuple(theirs if own < 0 else own for own, theirs in zip(shape, other)) if len(shape) == len(other) else shape


def _at_batch(shape: Shape, batch: int) -> Shape:
    return (batch, *shape[1:]) if shape[:1] == (-1,) else shape


class _Resized:
    """A side whose feeds are declared with other shapes. The open sizes after them follow by the ops' rules."""

    def __init__(self, side: Ranks, feeds: Shapes) -> None:
        self._side, self._feeds, self.mesh = side, feeds, side.mesh

    @property
    def manifest(self) -> Manifest:
        return self._side.manifest

    def fingerprint(self, rank: int) -> Hashable:
        return self._side.fingerprint(rank)

    def programs(self, rank: int) -> dict[str, Program]:
        programs = self._side.programs(rank)
        main = programs["main"]
        feeds = {name: main.vars[name].replace(shape=shape) for name, shape in self._feeds.items()}
        return programs | {"main": main.with_top(vars=main.vars | feeds)}

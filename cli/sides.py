"""The two sides of `meshpass diff`, and which of their ranks are compared."""

from collections.abc import Hashable, Iterator, Sequence

from meshpass.costs import costs_of
from meshpass.costs.cluster import Cluster
from meshpass.diffing import Diff, compare
from meshpass.diffing.selection import Selection
from meshpass.diffing.settings import Setting, explained
from meshpass.errors import MeshpassError
from meshpass.files.load import Stored
from meshpass.files.save import require_rank
from meshpass.ir import Program

from .comparable import Measured, measure_both

Pair = tuple[int, int]


class Side(Stored):
    """Keeps the rank that it read last, since standard input can be read only once."""

    _last: tuple[int, dict[str, Program]] | None = None

    def programs(self, rank: int) -> dict[str, Program]:
        if self._last is None or self._last[0] != rank:
            self._last = rank, super().programs(rank)
        return self._last[1]

    def for_costs(self) -> Stored:
        """Measuring reads every rank, which is faster if they share their ops."""
        return Stored(self._name, shares_ops=True) if self.ranks > 1 else self


def compare_sides(
    old: Side, new: Side, given: tuple[int, ...], selection: Selection, settings: Sequence[Setting]
) -> tuple[Diff, Pair, list[str]]:
    """The diff, its ranks and notes. With no rank given, it is of the first rank with a change that is selected."""
    pairs = _pairs(old, new, given)
    notes: list[str] = []
    unmatched: list[list[str]] = []
    found = None
    for pair in _distinct(old, new, pairs):
        before, after = old.programs(pair[0]), new.programs(pair[1])
        if before.keys() != after.keys():
            notes = ["only one side has a startup program, so the main programs alone are compared"]
            before, after = {"main": before["main"]}, {"main": after["main"]}
        whole = explained(compare(before, after), settings)
        unmatched.append(selection.unmatched(whole) if selection else [])
        selected = selection.of(whole)
        if found is None or (selected and not found[0]):
            found = selected, pair
        slips = [glob for glob in unmatched[0] if all(glob in others for others in unmatched)]
        if found[0] and not slips:
            break
    if slips:
        raise MeshpassError(f"{slips[0]} matches nothing in either program")
    assert found is not None
    difference, pair = found
    if difference and len(pairs) > 1:
        notes.append(f"this is rank {max(pair)} of {len(pairs):,}, the first that differs. --rank picks another")
    return difference, pair, notes


def _distinct(old: Side, new: Side, pairs: list[Pair]) -> Iterator[Pair]:
    """The first of each set of pairs with the same files. Later ranks are not read until they are asked for."""
    seen: set[Hashable] = set()
    for pair in pairs:
        files = old.fingerprint(pair[0]), new.fingerprint(pair[1])
        if files not in seen:
            seen.add(files)
            yield pair


def _pairs(old: Side, new: Side, given: tuple[int, ...]) -> list[Pair]:
    """A serial program stands beside every rank of a job."""
    if len(given) == 2:
        require_rank(old.ranks, given[0])
        require_rank(new.ranks, given[1])
        return [(given[0], given[1])]
    common = min((side.ranks for side in (old, new) if side.ranks > 1), default=1)
    for rank in given:
        require_rank(common, rank)
    return [(rank if old.ranks > 1 else 0, rank if new.ranks > 1 else 0) for rank in given or range(common)]


def measure_sides(
    old: Side, new: Side, only: tuple[int | None, int | None], batch: int | None, cluster: Cluster | None
) -> Measured:
    sides = old.for_costs(), new.for_costs()
    return measure_both(sides, only, lambda side, rank: costs_of(side, batch or 1, rank, cluster=cluster))


def manifest_notes(old: Side, new: Side) -> list[str]:
    """What decides how two jobs run, beside their programs."""
    was, now = old.manifest, new.manifest
    settings = "mesh", "rings", "micro_steps", "loss", "state", "stages"
    keys = [key for key in settings if getattr(was, key) != getattr(now, key)]
    return [f"the manifests differ in {', '.join(keys)}"] if was.exists and now.exists and keys else []

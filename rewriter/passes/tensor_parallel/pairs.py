"""Find the weights that can be split by column and then by row, with no traffic in between."""

from collections.abc import Callable
from typing import NamedTuple

from .regions import Dimension, Obstacle, Region, Regions


class MissedPair(NamedTuple):
    column: str
    row: str
    obstacle: Obstacle


def find_pairs(regions: Regions, is_free: Callable[[Region], bool]) -> list[Region]:
    """A region is a pair if weights produce it, weights consume it, and no op needs it whole."""
    chosen: list[Region] = []
    taken: set[str] = set()
    found = dict.fromkeys(regions.around(product.dimension) for product in regions.products)
    # A region that many matmuls consume is a residual stream, and would take the weights of the better pairs within.
    # So would a plain projection in front of a fused weight.
    for region in sorted(found, key=lambda region: (len(region.rows) > 1, region.is_linear)):
        weights = {*region.columns, *region.rows}
        if region.columns and region.rows and not region.obstacle and taken.isdisjoint(weights) and is_free(region):
            chosen.append(region)
            taken |= weights
    return chosen


def missed_pairs(regions: Regions, is_split: Callable[[str], bool]) -> list[MissedPair]:
    """Whole weights of which the first feeds the second and no other, each with what stands between them."""
    rows: dict[object, Dimension] = {product.op: product.dimension for product in regions.products if product.is_row}
    missed: dict[str, MissedPair] = {}
    for product in regions.products:
        column = regions.weights[product.dimension[0]]
        if product.is_row or is_split(column):
            continue
        names, reached = dict.fromkeys(product.op.writes), set[Dimension]()
        pending = list(names)
        while pending and len(reached) < 2:
            for reader in regions.users[pending.pop()]:
                if names.keys().isdisjoint(reader.reads):
                    continue
                if reader in rows:
                    reached.add(rows[reader])
                else:
                    pending += (name for name in reader.writes if name not in names)
                    names |= dict.fromkeys(reader.writes)
        if len(reached) == 1 and not is_split(row := regions.weights[(dimension := reached.pop())[0]]):
            obstacle = regions.around(dimension).obstacle or regions.around(product.dimension).obstacle
            if obstacle:
                missed.setdefault(row, MissedPair(column, row, obstacle))
    return list(missed.values())

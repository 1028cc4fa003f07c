"""The data of the mesh's picture. What many ranks or tensors have in common is written once."""

from typing import Any

from meshpass.cli.render.report import Report
from meshpass.cli.render.tables import MEMORY
from meshpass.costs.rank import RankCosts
from meshpass.diffing import printable
from meshpass.diffing.folding import pattern
from meshpass.spellings import spell_size


def mesh_data(report: Report) -> dict[str, Any] | None:
    if not report.manifest and not report.costs:
        return None
    owners: dict[tuple[int, ...], int] = {}
    tensors = [
        {
            "name": printable(name),
            "like": printable(pattern(name)),
            "splits": entry["dims_mapping"],
            "owners": owners.setdefault(tuple(entry["ranks"]), len(owners)),
            **({"perReplica": True} if entry.get("per_replica") else {}),
        }
        for name, entry in report.manifest.get("state", {}).items()
    ]
    sizes = report.manifest.get("mesh", report.costs[1].mesh.sizes() if report.costs else {})
    return {
        "axes": [{"name": printable(name), "size": size} for name, size in sizes.items()],
        "rings": [
            {"id": printable(ring), "groups": groups} for ring, groups in report.manifest.get("rings", {}).items()
        ],
        "costs": {rank.rank: _costs(rank) for rank in (report.costs[1].ranks if report.costs else ())},
        "tensors": tensors,
        "owners": list(owners),
    }


def _costs(rank: RankCosts) -> dict[str, Any]:
    return {
        "memory": {kind: [figure(rank), spell_size(figure(rank))] for kind, figure in MEMORY.items()},
        "rings": {
            printable(ring): [each.collectives, spell_size(each.sent_bytes)] for ring, each in rank.rings.items()
        },
    }

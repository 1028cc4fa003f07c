"""The ways to lay one update out on a cluster."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from math import isqrt

from ..costs.cluster import Cluster
from ..ir import Mesh

AXES = ("pp", "dp", "mp")  # mp is the innermost, so that its groups lie within a node


@dataclass(frozen=True)
class Candidate:
    precision: str
    pp: int = 1
    dp: int = 1
    mp: int = 1
    batch: int = 1  # samples in a micro-batch
    micro_steps: int = 1
    sharding: int = 0  # the stage of ZeRO
    accumulate: str = "owner"
    recompute: bool = False
    vocab: bool = False
    sequence: bool = False

    @property
    def mesh(self) -> Mesh:
        sizes = {axis: size for axis, size in zip(AXES, (self.pp, self.dp, self.mp)) if size > 1}
        return Mesh(tuple(sizes), tuple(sizes.values()))

    @property
    def passes(self) -> list[str]:
        options = ",".join(f"{name}=true" for name in ("vocab", "sequence") if getattr(self, name))
        specs = {
            f"tensor-parallel:{options}".rstrip(":"): self.mp > 1,
            f"amp:dtype={self.precision},level=o2": self.precision != "float32",
            "recompute": self.recompute,
            "data-parallel": self.dp > 1 and not self.sharding,
            f"sharding:stage={self.sharding}{',accumulate=replica' * (self.accumulate == 'replica')}": self.sharding,
            f"gradient-merge:steps={self.micro_steps}": self.pp == 1 and self.micro_steps > 1,
            f"pipeline:micro_batches={self.micro_steps}": self.pp > 1,
        }
        return [spec for spec, is_used in specs.items() if is_used]

    @property
    def place(self) -> str:
        return str(self.mesh) if self.mesh.axes else "one device"

    def __str__(self) -> str:
        return f"{' '.join(self.passes) or 'no pass'} on {self.place}"


@dataclass(frozen=True)
class Request:
    cluster: Cluster
    global_batch: int
    precision: str
    memory: int  # the most that a rank may need
    pinned: Mapping[str, object] = field(default_factory=dict)  # by the name of a candidate's field


def candidates(request: Request) -> Iterator[Candidate]:
    """Each uses every device. Among those that differ in one option, the plainer comes first."""
    cluster, pinned = request.cluster, request.pinned
    for mp, pp in product(divisors(cluster.devices), repeat=2):
        dp, spare = divmod(cluster.devices, mp * pp)
        if spare or request.global_batch % dp or (mp > cluster.per_node and "mp" not in pinned):
            continue
        share, flags = request.global_batch // dp, (False, True)
        stages, options = range(4 if dp > 1 else 1), flags if mp > 1 else (False,)
        for batch, stage, recompute, vocab, sequence in product(divisors(share), stages, flags, options, options):
            steps = share // batch
            for accumulate in ("owner", "replica") if stage > 1 and steps > 1 else ("owner",):
                each = Candidate(
                    request.precision, pp, dp, mp, batch, steps, stage, accumulate, recompute, vocab, sequence
                )
                if all(getattr(each, name) == value for name, value in pinned.items()):
                    yield each


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})

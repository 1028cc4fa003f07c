"""The checks of one rank that depend on its place in the job."""

from collections.abc import Iterator
from functools import partial

from ..ir import BATCH_AXIS, Op, Program
from ..ir.manifest import Manifest
from ..ir.schedule import PIPELINE_AXIS
from ..ops import exchange_of
from .finding import Diagnostic
from .gradients import Sum, gradient_diagnostics
from .layouts import LayoutCheck
from .manifest import manifest_diagnostics
from .schedule import schedule_diagnostics
from .views import RankView


class RankCheck:
    def __init__(self, view: RankView, manifest: Manifest, settled: set[Op]) -> None:
        self._view, self._manifest, self._mesh, self._settled = view, manifest, manifest.mesh, settled
        self._rings = dict(view.rings)

    def diagnostics(self, programs: dict[str, Program], flat: Program) -> Iterator[Diagnostic]:
        """Of the main program. `flat` is that program, unfolded."""
        manifest = self._manifest
        yield from self._distribution(flat)
        yield from manifest_diagnostics(programs | {"main": flat}, self._view, manifest)
        if manifest.stages is not None:
            turns = manifest.stages.schedule[self._view.stage]
            yield from schedule_diagnostics(programs["main"], turns, manifest.micro_steps)

    def _distribution(self, main: Program) -> Iterator[Diagnostic]:
        is_job = self._mesh.ranks > 1
        split = is_job or any(op.origin is not None and "ring_id" in op.attrs for op in main.all_ops())
        yield from LayoutCheck(main, split).diagnostics(self._axes if is_job else None, self._settled)
        local = {name for name, entry in self._manifest.state.items() if entry.per_replica}
        if not is_job:  # the groups are not known, but one ring is the same as itself
            yield from gradient_diagnostics(main, lambda op: Sum(op.attr("ring_id"), 1, True), BATCH_AXIS, None, local)
            return
        replicas = self._mesh.replicas.size
        yield from gradient_diagnostics(main, partial(self._sum, BATCH_AXIS), BATCH_AXIS, lambda _: replicas, local)
        if self._manifest.stages is not None:
            over_stages = partial(self._sum, PIPELINE_AXIS)
            yield from gradient_diagnostics(main, over_stages, PIPELINE_AXIS, self._keepers, local)

    def _keepers(self, parameter: str) -> int | None:
        """The number of stages that keep it."""
        entry = self._manifest.state.get(parameter)
        return None if entry is None else len({*map(self._manifest.stage_of, entry.ranks)})

    def _spanned(self, op: Op) -> dict[str, frozenset[int]]:
        """For each axis that a collective's group spans, the positions of its members."""
        own = self._rings.get(op.attr("ring_id"))
        return {axis: among for axis, among in zip(self._mesh.axes, own.positions if own else ()) if len(among) > 1}

    def _axes(self, op: Op) -> frozenset[str]:
        return frozenset(self._spanned(op))

    def _sum(self, axis: str, op: Op) -> Sum | None:
        if (among := self._spanned(op).get(axis)) is None:
            return None
        exchange = exchange_of(op)
        received = exchange is None or exchange.root in (None, self._rings[op.attr("ring_id")].root)
        return Sum(among, len(among), received)

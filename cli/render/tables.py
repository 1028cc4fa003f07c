"""The tables of a report, as printable text that each format lays out in its own way."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from meshpass.costs import Costs
from meshpass.costs.rank import RankCosts
from meshpass.costs.time import StepTime
from meshpass.diffing import CHANGE_KINDS, Diff, Tally, elided, printable
from meshpass.ir.manifest import Manifest
from meshpass.ir.schedule import BACKWARD, FORWARD, in_flight
from meshpass.syntax import format_size

_COMMONEST = 3
_MOST_TURNS = 16
MEMORY: dict[str, Callable[[RankCosts], int]] = {
    "parameters": lambda rank: rank.parameter_bytes,
    "gradients": lambda rank: rank.gradient_bytes,
    "optimizer": lambda rank: rank.optimizer_bytes,
    "activations": lambda rank: rank.activation_bytes,
    "peak": lambda rank: rank.peak_bytes,
}


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: range  # the columns that align right


def pass_table(diff: Diff, passes: Sequence[str]) -> Table:
    """A row for each of `passes`, then for any other pass that the diff names, then for unexplained changes."""
    tallies, rows = diff.by_pass(), []
    for name in dict.fromkeys([*passes, *sorted(tallies, key=lambda name: name is None)]):
        tally = tallies.get(name, Tally())
        types = ", ".join(f"{count:,} {op_type}" for op_type, count in tally.inserted_types.most_common(_COMMONEST))
        cells = ["(other)" if name is None else name, *(f"{tally.kinds[kind]:,}" for kind in CHANGE_KINDS), types]
        rows.append([*map(printable, cells)])
    return Table(["pass", *CHANGE_KINDS, "most inserted"], rows, range(1, 1 + len(CHANGE_KINDS)))


def cost_table(before: Costs, after: Costs) -> Table:
    """Each figure is that of the rank that has the most of it."""

    def row(title: str, figure: Callable[[Costs], int], format_as: Callable[[int], str] = format_size) -> list[str]:
        was, now = figure(before), figure(after)
        return [title, format_as(was), format_as(now), f"{now / was - 1:+.0%}" if was and now != was else ""]

    def most(figure: Callable[[RankCosts], int]) -> Callable[[Costs], int]:
        return lambda costs: max(map(figure, costs.ranks))

    rows = [
        row("ops", lambda costs: costs.by_type.total(), "{:,}".format),
        *(row(f"memory: {title}", most(figure)) for title, figure in MEMORY.items()),
        row(f"{period(after)}: batches, on all ranks", lambda costs: costs.micro_steps * costs.mesh.replicas.size, str),
        row(f"{period(after)}: FLOPs", most(lambda rank: rank.flops), format_count),
        row(f"{period(after)}: sent", most(lambda rank: sum(ring.sent_bytes for ring in rank.rings.values()))),
    ]
    if before.time and after.time:
        # The two sides may take different numbers of batches, so a change in per cent would mislead.
        was, now = time_figures(before.time), time_figures(after.time)
        rows += [[f"{period(after)}: {title}", was[title], now[title], ""] for title in now]
    return Table([f"for a rank{batch_words(after)}", "before", "after", "change"], rows, range(1, 4))


def time_figures(time: StepTime) -> dict[str, str]:
    parts = {f"time in {part}": format_seconds(seconds) for part, seconds in time.parts.items()}
    return {"estimated time": format_seconds(time.seconds), **parts, "FLOP utilisation": f"{time.utilisation:.0%}"}


def time_table(costs: Costs) -> Table:
    if costs.time is None:
        return Table([], [], range(0))
    header = [f"{period(costs)} on {printable(costs.time.cluster)}", ""]
    return Table(header, list(time_figures(costs.time).items()), range(1, 2))


def memory_table(costs: Costs) -> Table:
    columns = dict(MEMORY)
    if costs.fullest_at_startup.startup_peak_bytes is not None:
        columns["startup"] = lambda rank: rank.startup_peak_bytes or 0
    rows = _by_rank(costs, lambda rank: [tuple(format_size(figure(rank)) for figure in columns.values())])
    return Table(["ranks", *columns], rows, range(1, 1 + len(columns)))


def ring_table(costs: Costs) -> Table:
    def rings(rank: RankCosts) -> list[tuple[str, ...]]:
        return [
            (printable(ring), f"{each.collectives:,}", format_size(each.payload_bytes), format_size(each.sent_bytes))
            for ring, each in sorted(rank.rings.items())
        ]

    header = ["ranks", "ring", f"collectives {period(costs)}", "payload", "sent"]
    return Table(header, _by_rank(costs, rings), range(1, 5))


def stage_table(manifest: Manifest) -> Table:
    """It has rows only for a pipeline. F2 is the forward pass of micro-batch 2, and B2 its backward pass."""
    header, rows = ["stage", "ranks", "ends at", "in flight", "schedule"], []
    if manifest.stages is not None:
        for stage, (end, turns) in enumerate(zip([*manifest.stages.cuts, "the loss"], manifest.stages.schedule)):
            ranks = [rank for rank in range(manifest.mesh.ranks) if manifest.stage_of(rank) == stage]
            passes = [f"{name[0].upper()}{index}" for name, index in turns if name in (FORWARD, BACKWARD)]
            shown = passes if len(passes) <= _MOST_TURNS else [*passes[: _MOST_TURNS - 2], "...", passes[-1]]
            rows.append([str(stage), elided(ranks), printable(end), str(in_flight(turns)), " ".join(shown)])
    return Table(header, rows, range(3, 4))


def _by_rank(costs: Costs, rows_of: Callable[[RankCosts], list[tuple[str, ...]]]) -> list[list[str]]:
    """Ranks with the same figures share a row."""
    ranks: dict[tuple[str, ...], list[int]] = {}
    for rank in costs.ranks:
        for row in rows_of(rank):
            ranks.setdefault(row, []).append(rank.rank)
    return [["all" if len(own) == costs.mesh.ranks > 1 else elided(own), *row] for row, own in ranks.items()]


def period(costs: Costs) -> str:
    return "a run" if costs.by_role.keys() <= {"forward"} else "an update"


def batch_words(costs: Costs) -> str:
    return f", at batch {costs.batch:,}" if costs.takes_batch else ""


def format_count(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 6)
    return f"{count / 1000**power:.2f} {' KMGTPE'[power]}" if power else str(count)


def format_seconds(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1000:.2f} ms"

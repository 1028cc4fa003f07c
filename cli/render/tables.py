"""The tables of a report, as printable text that each format lays out in its own way."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from meshpass.costs import Costs
from meshpass.costs.rank import RankCosts
from meshpass.costs.time import StepTime
from meshpass.diffing.settings import Setting
from meshpass.ir.manifest import Manifest
from meshpass.ir.schedule import BACKWARD, FORWARD, in_flight
from meshpass.syntax import format_size
from meshpass.text import printable

from .ranges import ranges_text

Figure = Callable[[RankCosts], int]

PEAK, WORSE = "memory: peak", "worse"
INDENT = "  "  # opens the title of a row that is part of the one above
_NOT_AT_ONCE = "memory: not held at once"
_MOST_TURNS = 16
_TRAINING_MEMORY: dict[str, Figure] = {
    "parameters": lambda rank: rank.parameter_bytes,
    "gradients": lambda rank: rank.gradient_bytes,
    "optimizer": lambda rank: rank.optimizer_bytes,
    "activations": lambda rank: rank.activation_bytes,
}
# Without an update, the state that a pass adds is the model's too, as a folded weight is.
_INFERENCE_MEMORY: dict[str, Figure] = {
    "parameters": lambda rank: rank.parameter_bytes + rank.optimizer_bytes,
    "activations": lambda rank: rank.activation_bytes + rank.gradient_bytes,
}
_OF_ANY_SIZE = "memory: parameters", "memory: optimizer"  # rows that the feeds' sizes do not change


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: range  # the columns that align right


def trains(*sides: Costs) -> bool:
    return any(costs.by_role.keys() - {"forward"} for costs in sides)


def memory_kinds(*sides: Costs) -> dict[str, Figure]:
    kinds = _TRAINING_MEMORY if trains(*sides) else _INFERENCE_MEMORY
    has_buckets = any(rank.bucket_bytes for costs in sides for rank in costs.ranks)
    return kinds | {"buckets": lambda rank: rank.bucket_bytes} if has_buckets else kinds


def settings_table(settings: Sequence[Setting]) -> Table:
    rows = [[*map(printable, (each.name, each.before, each.after))] for each in settings]
    return Table(["setting", "before", "after"], rows, range(0))


def cost_table(before: Costs, after: Costs, *, same_size: bool = True, brief: bool = False) -> Table:
    """Each row names the rank that its figures are of. With `brief`, the peak and the time are not broken down."""
    sides, rows = (before, after), list[list[str]]()
    each = period(*sides)

    def add(title: str, figures: Sequence[int], whose: str, show: Callable[[int], str] = format_size) -> None:
        was, now = figures
        change = _change(was, now, show) if same_size or title in _OF_ANY_SIZE else ""
        is_worse = change and now > was and title.startswith(PEAK)
        rows.append([title, show(was), show(now), f"{change} {WORSE}" if is_worse else change, whose])

    def add_most(title: str, figure: Figure, show: Callable[[int], str] = format_size) -> None:
        add(title, [max(map(figure, costs.ranks)) for costs in sides], _whose(sides, figure), show)

    if not brief:
        kinds, whose = memory_kinds(*sides), _whose(sides, lambda rank: rank.peak_bytes)
        for title, figure in kinds.items():
            add(f"memory: {title}", [figure(costs.fullest) for costs in sides], whose)
        # Each kind is at its own most, which need not be at the peak.
        excess = [sum(figure(costs.fullest) for figure in kinds.values()) - costs.fullest.peak_bytes for costs in sides]
        if any(excess):
            rows.append([_NOT_AT_ONCE, *("-" * bool(size) + format_size(size) for size in excess), "", whose])
    add_most(PEAK, lambda rank: rank.peak_bytes)
    if all(costs.fullest_at_startup.startup_peak_bytes is not None for costs in sides):
        add_most(f"{PEAK} in startup", lambda rank: rank.startup_peak_bytes or 0)
    batches = [costs.micro_steps * costs.mesh.replicas.size for costs in sides]
    if trains(*sides) or batches != [1, 1]:
        add(f"{each}: batches", batches, "all ranks", "{:,}".format)
    add_most(f"{each}: FLOPs", lambda rank: rank.flops, format_count)
    if any(rank.rings for costs in sides for rank in costs.ranks):
        add_most(f"{each}: sent", lambda rank: sum(ring.sent_bytes for ring in rank.rings.values()))
    if before.time and after.time:
        # The two sides may take different numbers of batches, so a change in per cent would mislead.
        was, now = time_figures(before.time), time_figures(after.time)
        rows += [
            [f"{each}: {title}", was[title], now[title], "", "all ranks"] for title in [*now][: 1 if brief else None]
        ]
    header = [f"costs{batch_words(after)}", "before", "after", "change", "of"]
    columns = len(header) - all(costs.mesh.ranks == 1 for costs in sides)
    return Table(header[:columns], [row[:columns] for row in rows], range(1, 4))


def _change(was: int, now: int, show: Callable[[int], str]) -> str:
    """In per cent, unless that would round to nothing or run into thousands."""
    if not was or now == was:
        return ""
    share = now / was - 1
    if share >= 10:
        return f"{now / was:,.0f} times"
    return f"{share:+.0%}" if abs(share) >= 0.01 else f"{'+' if now > was else '-'}{show(abs(now - was))}"


def _whose(sides: Sequence[Costs], figure: Figure) -> str:
    """The rank that has the most, on each side whose ranks differ in the figure."""
    ranks = []
    for costs in sides:
        most = max(costs.ranks, key=figure)
        if sum(figure(rank) == figure(most) for rank in costs.ranks) < costs.mesh.ranks:
            ranks.append(str(most.rank))
    return f"rank {', then '.join(dict.fromkeys(ranks))}" if ranks else "each rank"


def time_figures(time: StepTime) -> dict[str, str]:
    parts = {f"time in {part}": format_seconds(seconds) for part, seconds in time.parts.items()}
    return {"estimated time": format_seconds(time.seconds), **parts, "FLOP utilisation": f"{time.utilisation:.0%}"}


def time_table(costs: Costs) -> Table:
    if costs.time is None:
        return Table([], [], range(0))
    header = [f"{period(costs)} on {printable(costs.time.cluster)}", ""]
    return Table(header, list(time_figures(costs.time).items()), range(1, 2))


def memory_table(costs: Costs) -> Table:
    columns = memory_kinds(costs) | {"peak": lambda rank: rank.peak_bytes}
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
            rows.append([str(stage), ranges_text(ranks), printable(end), str(in_flight(turns)), " ".join(shown)])
    return Table(header, rows, range(3, 4))


def _by_rank(costs: Costs, rows_of: Callable[[RankCosts], list[tuple[str, ...]]]) -> list[list[str]]:
    """Ranks with the same figures share a row."""
    ranks: dict[tuple[str, ...], list[int]] = {}
    for rank in costs.ranks:
        for row in rows_of(rank):
            ranks.setdefault(row, []).append(rank.rank)
    return [["all" if len(own) == costs.mesh.ranks > 1 else ranges_text(own), *row] for row, own in ranks.items()]


def period(*sides: Costs) -> str:
    return " or ".join(dict.fromkeys("an update" if trains(costs) else "a run" for costs in sides))


def batch_words(costs: Costs) -> str:
    return f", at batch {costs.batch:,}" if costs.takes_batch else ""


def format_count(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 6)
    return f"{count / 1000**power:.2f} {' KMGTPE'[power]}" if power else str(count)


def format_seconds(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1000:.2f} ms"

"""The one resharder: the ops that take a value from one layout to another. It builds all of a job's collectives."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from ..analysis.shapes import is_open
from ..ir import FLOATS, Attr, DType, Layout, Mapping, Mesh, Op, ProcessGroup, RankMask, Shape, Var, build
from ..ir.edit import ProgramEdit
from ..ir.layout import CONTIGUOUS, REPLICATED, Reduction, axes_of, axis_of, sections_of

SENT_DTYPES = FLOATS | {DType.INT32, DType.INT64}  # every target can broadcast these


def shard_of(var: Var, mapping: Mapping, mesh: Mesh) -> Var:
    """One rank's shard of the variable, under another mapping."""
    sizes = mesh.sizes()
    each = zip(var.shape, axes_of(var.mapping), axes_of(mapping))
    shape = tuple(size * sizes.get(old or "", 1) // sizes.get(new or "", 1) for size, old, new in each)
    return var.replace(shape=shape, layout=Layout(mapping))


class Resharder:
    """It builds ops of one role. `channel` picks one of several rings over the same groups."""

    def __init__(self, edit: ProgramEdit, mesh: Mesh, role: int, channel: int = 0) -> None:
        self.edit, self.mesh, self.role, self.channel = edit, mesh, role, channel

    def in_place(
        self, name: str, source: Layout, target: Layout = REPLICATED, how: Reduction = Reduction.SUM
    ) -> list[Op]:
        """Between layouts that give the variable one shape, so that it can keep its memory."""
        ops: list[Op] = []
        owner = source.owner
        # Reducing to the owner comes first, since it leaves the other groups less to do.
        for group in sorted(source.partial - target.partial, key=lambda group: (not _owns(target, group), group)):
            if owner is None and target.owner is not None and _owns(target, group):
                owner = target.owner
                ops.append(build.reduce(name, owner._replace(group=self._ring(group)), self.role))
            else:
                ops += build.masked([build.all_reduce(name, name, self._ring(group), self.role, how)], owner)
        if owner is not None and owner != target.owner:
            ops.append(build.broadcast(name, owner, self.role))
        return ops

    def all_reduce(self, name: str, groups: Iterable[ProcessGroup], how: Reduction = Reduction.SUM) -> list[Op]:
        return self.in_place(name, Layout(partial=frozenset(groups)), how=how)

    def from_first(self, names: Iterable[str], groups: Sequence[ProcessGroup]) -> list[Op]:
        """For values that each rank has drawn for itself. Each group takes those of its first rank."""
        return [build.broadcast(name, RankMask(group, 0), self.role) for name in names for group in groups]

    def on_any_rank(self, flag: Var, groups: Sequence[ProcessGroup], hint: str) -> list[Op]:
        """Sets a boolean on all ranks if one has it set. Collectives do not take booleans."""
        number = self.edit.temporary(hint, flag, dtype=DType.INT32)
        across = [op for group in groups for op in self.all_reduce(number.name, [group], Reduction.MAX)]
        return [build.cast(flag, number, self.role), *across, build.cast(number, flag, self.role)]

    def room(self, var: Var, owner: RankMask) -> list[Op]:
        """A rank that lacks the variable needs this before a broadcast can fill it."""
        return build.masked([build.empty(var, self.role)], owner._replace(others=True))

    def copy(self, value: Var, mapping: Mapping, hint: str, into: Var | None = None) -> tuple[list[Op], Var]:
        """From the variable's own layout to another variable that has this mapping, and is otherwise replicated.

        Returns the ops and their result, which is `into` if that is given. New variables are named after `hint`.
        """
        owner, ops, moves = value.layout.owner, [], self._moves(value, mapping)
        if owner is not None:  # one broadcast, straight into the result
            assert not moves
            result = into or self.edit.temporary(f"{hint}.copy", value, layout=Layout(value.layout.dims))
            own = build.masked([build.assign(value.name, result.name, self.role)], owner)
            return [*own, *self.room(result, owner), *self.in_place(result.name, value.layout)], result
        for index, (dim, group) in enumerate(moves):
            dims, gathers = list(value.mapping), dim is not None and value.mapping[dim] is not None
            if dim is not None:
                dims[dim] = None if gathers else mapping[dim]
            like, sums = shard_of(value, tuple(dims), self.mesh), group in value.layout.partial
            like.layout = like.layout._replace(partial=value.layout.partial - {group})
            suffix = "summed" if sums else "gathered" if gathers else "sliced"
            result = into if into and index == len(moves) - 1 else self.edit.temporary(f"{hint}.{suffix}", like)
            if dim is None:
                ops.append(build.all_reduce(value.name, result.name, group, self.role))
            else:
                move = self._gather if gathers else self._scatter if sums else self._slice
                ops += move(value, result, dim, group, hint)
            value = result
        return ops, value

    def hand_over(self, var: Var, owner: RankMask, marks: dict[str, Attr]) -> tuple[list[Op], list[Op]]:
        """The ops of the rank that has a value, and of those that get it under the same name. Open sizes go first.

        `marks` are for the op that makes room for it.
        """
        carrier = var if var.dtype in SENT_DTYPES else self.edit.temporary(f"{var.name}.int32", var, dtype=DType.INT32)
        send = [] if carrier is var else [build.cast(var, carrier, self.role)]
        receive, room = [], build.empty(carrier, self.role)
        if is_open(var.shape):
            measured = self.edit.temporary(f"{var.name}.shape", Var("", DType.INT32, (len(var.shape),)))
            # The cast also puts the sizes on the device.
            sizes = self.edit.temporary(f"{var.name}.sizes", measured, dtype=DType.INT64)
            tell = build.broadcast(sizes.name, owner, self.role)
            send += [build.shape(var.name, measured.name, self.role), build.cast(measured, sizes, self.role), tell]
            receive, room = [build.empty(sizes, self.role), tell], build.empty_of_shape(carrier, sizes.name, self.role)
        transfer, back = build.broadcast(carrier.name, owner, self.role), build.cast(carrier, var, self.role)
        return [*send, transfer], [*receive, room.marked(marks), transfer, *([] if carrier is var else [back])]

    def _moves(self, value: Var, target: Mapping) -> list[tuple[int | None, ProcessGroup]]:
        """The sums, the dimensions to gather, and then those to slice. A sum and a slice may be one reduce-scatter."""
        source = value.mapping
        differing = [dim for dim, (old, new) in enumerate(zip(source, target)) if old != new]
        sliced = {target[dim]: dim for dim in differing if source[dim] is None}
        sums = [(sliced.get(group.name), group) for group in sorted(value.layout.partial)]
        splits = ((dim, side[dim]) for side in (source, target) for dim in differing)
        others = [(dim, self.mesh.group(axis_of(split))) for dim, split in splits if split]
        return sums + [move for move in others if move not in sums]

    def _scatter(self, partial: Var, shard: Var, dim: int, group: ProcessGroup, hint: str) -> list[Op]:
        if dim == 0:
            return [build.reduce_scatter(partial.name, shard.name, group, self.role)]
        # Paddle scatters along the first dimension only.
        parts = [self.edit.temporary(f"{hint}.part", partial, shape=shard.shape).name for _ in range(group.size)]
        stacked = self.edit.temporary(f"{hint}.stacked", partial, shape=_stacked(shard, group)).name
        return [
            build.split(partial.name, parts, self.role, dim),
            build.concat(parts, stacked, 0, self.role),
            build.reduce_scatter(stacked, shard.name, group, self.role),
        ]

    def _gather(self, shard: Var, result: Var, dim: int, group: ProcessGroup, hint: str) -> list[Op]:
        is_contiguous = sections_of(shard.mapping[dim]) == CONTIGUOUS
        if dim == 0 and is_contiguous:
            return [build.all_gather(shard.name, result.name, group, self.role)]
        # Paddle gathers along the first dimension only.
        stacked = self.edit.temporary(f"{hint}.stacked", result, shape=_stacked(shard, group)).name
        parts = [self.edit.temporary(f"{hint}.part", result, shape=shard.shape).name for _ in range(group.size)]
        ops = [build.all_gather(shard.name, stacked, group, self.role), build.split(stacked, parts, self.role)]
        if not is_contiguous:
            by_rank = [self._sections(shard, result, dim, hint) for _ in parts]
            ops += [build.split_sections(part, sections, dim, self.role) for part, sections in zip(parts, by_rank)]
            parts = [var.name for section in zip(*by_rank) for var in section]
        return [*ops, build.concat(parts, result.name, dim, self.role)]

    def _slice(self, whole: Var, shard: Var, dim: int, group: ProcessGroup, hint: str) -> list[Op]:
        if sections_of(shard.mapping[dim]) == CONTIGUOUS:
            return [build.own_slice(whole.name, shard, dim, group, self.role)]
        parts = self._sections(shard, whole, dim, hint)
        starts = accumulate((part.shape[dim] * group.size for part in parts), initial=0)
        ops = [build.own_slice(whole.name, part, dim, group, self.role, start) for part, start in zip(parts, starts)]
        return [*ops, build.concat([part.name for part in parts], shard.name, dim, self.role)]

    def _sections(self, shard: Var, like: Var, dim: int, hint: str) -> list[Var]:
        """A new variable for each section of a shard."""
        sections = sections_of(shard.mapping[dim])
        sizes = (shard.shape[dim] * share // sum(sections) for share in sections)
        shapes = ((*shard.shape[:dim], size, *shard.shape[dim + 1 :]) for size in sizes)
        return [self.edit.temporary(f"{hint}.section", like, shape=shape) for shape in shapes]

    def _ring(self, group: ProcessGroup) -> ProcessGroup:
        return group._replace(channel=self.channel)


def _stacked(shard: Var, group: ProcessGroup) -> Shape:
    return max(shard.shape[0] * group.size, -1), *shard.shape[1:]


def _owns(layout: Layout, group: ProcessGroup) -> bool:
    return layout.owner is not None and layout.owner.group == group

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from passes.analysis.partition import Update, UpdatePart, partition, updates_of
from passes.ir import Op, Program, Shard, Type
from passes.mesh import REPLICAS_RING
from passes.rewrites.builder import Builder, at
from passes.rewrites.comm.all_reduce import buckets
from passes.sections import Section

_Parts = tuple[UpdatePart, ...]


@dataclass(frozen=True)
class ShardUpdates:
    """Gives each update, with its state, to one replica, which then broadcasts the new weights.

    If whole parameters cannot be spread evenly, the largest are divided by rows among all replicas.

    Before: a = adam_(a, a@GRAD, a.moment)    w = adam_(w, w@GRAD, w.moment)
    After:  w@ROWS.0 = take_rows(w, 0, 5)    w@ROWS.1 = take_rows(w, 5, 10)
            replica 0: a = adam_(a, ...)    w@ROWS.0 = adam_(w@ROWS.0, ..., w.moment@ROWS.0)
            replica 1: w@ROWS.1 = adam_(w@ROWS.1, ..., w.moment@ROWS.1)
            broadcast(a, w@ROWS.0, root=0)    broadcast(w@ROWS.1, root=1)
            w = join_rows(w, w@ROWS.0, w@ROWS.1)
    """

    replicas: int
    bucket_bytes: int
    tensor_ranks: int = 1

    def __call__(self, program: Program) -> Program:
        updates = updates_of(program) if self.replicas > 1 else []
        by_holders: dict[tuple[int, ...], list[Update]] = defaultdict(list)
        for update in updates:
            by_holders[program.holders[update.parameter]].append(update)
        parts: dict[str, _Parts] = {}
        for group in by_holders.values():
            parts.update(partition(group, self.replicas, self.tensor_ranks))

        out = Builder(program)
        update_at = {index: update for update in updates for index in update.ops}
        for index, op in enumerate(program.ops):
            own = parts[update_at[index].parameter] if index in update_at else ()
            if len(own) == 1:
                out.ops.append(replace(op, replica=own[0].replica))
            elif own and update_at[index].parameter in op.outputs:
                _divide(op, update_at[index].parameter, own, out)
            else:
                out.ops.append(op)
        for holders, group in by_holders.items():
            self._spread({each.parameter: parts[each.parameter] for each in group}, holders, out)

        shards: dict[str, tuple[Shard, ...]] = {}
        for update in updates:
            own = parts[update.parameter]
            for name in update.state if len(own) == 1 else update.row_state:
                shards[name] = tuple(Shard(_name_of(name, part), *part) for part in own)
        wholes = {shard.name: name for name, each in shards.items() for shard in each}
        return out.finish(
            startup=tuple(_startup(program.startup, shards, out.types)),
            state={**program.state, **{new: program.state[old] for new, old in wholes.items()}},
            holders={**program.holders, **{n: program.holders[old] for n, old in wholes.items()}},
            shards=shards,
        )

    def _spread(self, parts: Mapping[str, _Parts], holders: tuple[int, ...], out: Builder) -> None:
        owned: dict[int, list[str]] = defaultdict(list)
        for parameter, own in parts.items():
            for part in own:
                owned[part.replica].append(_name_of(parameter, part))
        for rank in holders:
            where = at(rank, Section.UPDATE)
            for root, names in sorted(owned.items()):
                attrs = {"ring_id": REPLICAS_RING, "root": root}
                for bucket in buckets(names, out.types, self.bucket_bytes):
                    out.ops.append(where.beside("broadcast", bucket, *bucket, **attrs))
            for parameter, own in parts.items():
                if len(own) > 1:
                    rows = [_name_of(parameter, part) for part in own]
                    out.update(where, "join_rows", parameter, *rows)


def _name_of(name: str, part: UpdatePart) -> str:
    return name if part.start is None else f"{name}@ROWS.{part.replica}"


def _take_rows(where: Op, name: str, rows: str, part: UpdatePart | Shard) -> Op:
    return where.beside("take_rows", [name], rows, start=part.start, stop=part.stop)


def _divide(op: Op, parameter: str, parts: _Parts, out: Builder) -> None:
    """Each replica applies an elementwise update to its rows. All keep its scalar state."""
    shape = out.types[parameter].shape
    whole = [name for name in dict.fromkeys(op.inputs) if out.types[name].shape == shape]
    for part in parts:
        assert part.start is not None and part.stop is not None
        names = {name: _name_of(name, part) for name in whole}
        for name, rows in names.items():
            out.types[rows] = Type(out.types[name].dtype, (part.stop - part.start, *shape[1:]))
            if name == parameter:  # the other replicas need somewhere to receive these rows
                out.ops.append(_take_rows(op, name, rows, part))
            elif name not in op.outputs:
                out.ops.append(replace(_take_rows(op, name, rows, part), replica=part.replica))
        outputs = tuple(names.get(name, name) for name in op.outputs)
        out.ops.append(replace(op.reading(names), outputs=outputs, replica=part.replica))


def _startup(
    ops: tuple[Op, ...], shards: Mapping[str, tuple[Shard, ...]], types: dict[str, Type]
) -> Iterator[Op]:
    """State that a replica does not keep whole is a temporary there, if it is made at all."""
    for op in ops:
        name = next((name for name in op.outputs if name in shards), None)
        if name is None:
            yield op
        elif len(shards[name]) == 1:
            yield replace(op, replica=shards[name][0].replica)
        else:
            whole = f"{name}@WHOLE"
            types[whole] = types[name]
            yield replace(op, outputs=(whole,))
            for shard in shards[name]:
                yield replace(_take_rows(op, whole, shard.name, shard), replica=shard.replica)

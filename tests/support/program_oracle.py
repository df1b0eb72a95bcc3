"""Decides whether two programs mean the same, by running them. It is apart from the verifier.

Every rank of every replica runs every micro-batch, with its own seed and its own number of rows. A
tensor is an integer modulo a large prime: sums and products are exact, gradient ops are linear, and
any other op is a hash of its operands. Transfers block, and using a tensor that a stream still
works on is a fault. So is a call that does not fit its op's signature. A value that is kept in
another type than in the correct program becomes a hash of itself.
"""

import functools
import inspect
from collections import ChainMap, defaultdict
from fractions import Fraction
from hashlib import blake2s

from passes.analysis.sharding.experts import ops_at
from passes.ir import GLOBAL_ROWS, GLOBAL_SHARE, REPLICA_ROWS, REPLICA_SHARE, ROW_FACTOR, ROWS
from passes.ops.inserted import CONSUMING, DECLARED, GATES, ROUTING, Implementations, is_declared
from passes.ops.registry import forward_rule_of
from passes.sections import AFTER_TASKS

PRIME = 2**61 - 1
AWAY, COMING = 3**30, 5**20  # factors that spoil a value on the host, and on its way back
signature = functools.cache(inspect.signature)


class Fault(Exception):
    pass


def digest(*things):
    return int.from_bytes(blake2s(repr(things).encode(), digest_size=7).digest(), "little")


def number(value):
    fraction = Fraction(value).limit_denominator(10**9)
    return ratio(fraction.numerator, fraction.denominator)


def ratio(x, divisor):
    return x * pow(divisor, -1, PRIME) % PRIME if divisor else 0


ARITHMETIC = Implementations(
    fill_constant=lambda _, value: number(value),
    zero_bucket=lambda _: 0,
    fill_=lambda _, x, value: number(value),
    convert=lambda _, x: x,
    overwrite=lambda _, target, x: x,
    scale=lambda _, x, scale, bias: x * number(scale) + number(bias),
    weigh=lambda _, x, factor: x * factor,
    ratio=lambda _, x, divisor: ratio(x, divisor),
    accumulate=lambda _, total, x, gate=None: total + x,
    gated=lambda _, x, gate: x,
    addend=lambda _, x, gate=None: x,
    add_scalars=lambda _, *scalars: sum(scalars),
    keep_own_rows=lambda _, parts: parts,
    own_share=lambda _, x: x,
    collect_rows=lambda place, parts, x: parts + digest(place, x),
    own_rows=lambda place, x, parts=None, **layout: x * digest(place, parts, layout),
)


def part_of(x, index):
    return x * digest("take", index)


def reshard(at, x, axis, partial, tokens):
    index = getattr(at, axis)
    return [x * digest("pad", index) if partial else part_of(x, index)]


# These get the rank's coordinates. Unlike the verifier, this gives each its own numbers.
ON_PARTS = Implementations(
    reshard=reshard,
    offload=lambda _, *values: [x * AWAY for x in values],
    offload_into=lambda _, *operands: [x * AWAY for x in operands[len(operands) // 2 :]],
    prefetch=lambda _, *values: [ratio(x * COMING, AWAY) for x in values],
    reload=lambda _, *values: [ratio(x, COMING) for x in values],
    cut_rows=lambda at, x: [part_of(x, at.data)],
    rescale=lambda _, rows, of, x, powers: [x * digest(rows, of, powers)],
    view_shards=lambda at, *wholes, axis: [part_of(x, getattr(at, axis)) for x in wholes],
    split_cross_entropy=lambda _, logits, *whole, **attrs: [digest(logits, whole), digest(whole)],
)


def outcome(program, compiled):
    """The state and the fetchable values of each rank after each step, or None after a fault."""
    world = compiled.plan.layout.mesh.ranks()
    ranks = [Rank(program, compiled, rank) for rank in world]
    scripts = [rank.life() for rank in ranks]
    try:
        calls = [next(script, None) for script in scripts]
        while any(calls):
            group = next(
                call[0]
                for call in calls
                if call and all(calls[r] and calls[r][:2] == call[:2] for r in call[0])
            )
            for rank, result in zip(group, exchange([calls[rank][2:] for rank in group])):
                calls[rank] = scripts[rank].send(result)
    except (
        Fault,
        LookupError,
        TypeError,
        StopIteration,
    ):  # a read of nothing, a bad call, a deadlock
        return None
    return [rank.seen for rank in ranks]


def exchange(calls):
    ops, tensors = zip(*calls)
    first = ops[0]
    if [op.type for op in ops] == ["send_v2", "recv_v2"]:
        return [[], tensors[0]]
    if len({(op.type, repr(op.attrs), len(op.inputs)) for op in ops}) > 1:
        raise Fault
    if first.type == "broadcast" and first.attrs["root"] < len(ops):
        return [tensors[first.attrs["root"]]] * len(ops)
    if first.type == "all_gather_rows":
        return [[digest(tensors)]] * len(ops)
    if first.type in ("all_gather", "all_gather_into"):
        parts = (each[-len(first.outputs) :] for each in tensors)
        return [[digest(copies) for copies in zip(*parts)]] * len(ops)
    if first.type == "all_to_all" or first.type in ROUTING:
        what = first.type, first.attrs, tensors
        return [
            [digest(what, rank, n) for n in range(len(first.outputs))] for rank in range(len(ops))
        ]
    if first.type == "reduce_scatter":
        sums = [sum(copies) for copies in zip(*tensors)]
        return [[part_of(x, rank) for x in sums] for rank in range(len(ops))]
    if first.type != "all_reduce":
        raise Fault
    combine = max if first.attrs.get("reduce") == "max" else sum
    return [[combine(copies) % PRIME for copies in zip(*tensors)]] * len(ops)


class Rank:
    def __init__(self, program, compiled, rank):
        self.program, self.plan, self.rank = program, compiled.plan, rank
        at = self.plan.layout.mesh.coordinates(rank)
        self.replica, self.pipeline_rank = at.data, at.pipeline
        self.at = at
        self.generator, self.step, self.seen = digest("seed", rank), None, []
        self.correct_types = compiled.program.types
        self.computing, self.in_flight = set(), defaultdict(set)
        held = (name for name, holders in program.holders.items() if self.pipeline_rank in holders)
        self.scope = {name: digest("unset", name) for name in held}
        self.sections = defaultdict(list)
        for op in ops_at(program.ops, program, at):
            self.sections[op.section_key].append(op)
        self.gradients = {program.loss_gradient}
        for op in compiled.program.ops:
            if op.role == "backward" and not self.gradients.isdisjoint(op.inputs):
                self.gradients.update(op.outputs if op.section in ("B", "W", "BW", "whole") else ())
        graph = self.plan.placed
        forward = [name for op in graph.ops if op.role == "forward" for name in op.outputs]
        self.fetchable = {each for name in forward for each in program.aliases.get(name, [name])}

    def life(self):
        yield from self.run(
            ops_at(self.program.startup, self.program, self.at), ChainMap({}, self.scope)
        )
        self.record([])
        gated = any(op.type in GATES for op in self.program.ops)
        for self.step in range(6 if gated else 2):
            feeds = list(self.feeds())
            values = ChainMap({n: feeds[0][n] for n in (REPLICA_ROWS, GLOBAL_ROWS)}, self.scope)
            frames = [values.new_child(given) for given in feeds]
            yield from self.run(self.sections["begin", None, None], values)
            for index, frame in enumerate(frames):
                yield from self.run(self.sections["count", None, None], frame, index)
            yield from self.run(self.sections["total", None, None], values)
            for kind, stage, index, *peer in self.program.orders[self.pipeline_rank]:
                if kind == "whole":
                    yield from self.run(self.sections[kind, None, None], values)
                    continue
                ops = self.sections[kind, stage, peer[0] if peer else None]
                yield from self.run(ops, frames[index], index)
            for section in AFTER_TASKS:
                yield from self.run(self.sections[section, None, None], values)
            self.record([values, *frames])
        yield None

    def feeds(self):
        count, replicas = self.plan.settings.accumulate_steps, self.plan.layout.mesh.data
        rows = [[2 + index + 5 * replica for index in range(count)] for replica in range(replicas)]
        sharing = rows if self.plan.gradient_replicas > 1 else [rows[self.replica]]
        for index, own in enumerate(rows[self.replica]):
            share = ratio(own, sum(map(sum, sharing)))
            yield {n: digest(n, self.step, self.replica, index) for n in self.program.feeds} | {
                REPLICA_SHARE: ratio(own, sum(rows[self.replica])),
                GLOBAL_SHARE: share,
                ROWS: own,
                REPLICA_ROWS: sum(rows[self.replica]),
                GLOBAL_ROWS: sum(map(sum, rows)),
                ROW_FACTOR: share * count * len(sharing) % PRIME,
            }

    def record(self, frames):
        if self.in_flight:
            raise Fault
        fetched = [{n: v for n, v in f.maps[0].items() if n in self.fetchable} for f in frames]
        self.seen.append((dict(self.scope), fetched))

    def run(self, ops, values, micro_batch=0):
        for op in ops:
            if self.program.rank_of(op) != self.pipeline_rank:
                continue
            if is_declared(op):
                signature(DECLARED[op.type]).bind(None, *op.inputs, **op.attrs)
            if op.type == "c_sync_calc_stream":
                self.computing.clear()
            elif op.type == "c_sync_comm_stream":
                self.group(op)
                self.in_flight.pop(op.attrs["ring_id"], None)
            elif op.type == "seed":
                own = () if op.attrs["shared"] else (self.replica, micro_batch)
                part = [getattr(self.at, axis) for axis in op.attrs.get("split", ())]
                self.generator = digest(self.step, op.attrs["stream"], own, part)
            elif any(not busy.isdisjoint(op.inputs) for busy in self.in_flight.values()):
                raise Fault
            elif op.type in GATES:
                if self.skips(op, values):
                    return
            else:
                operands = [values[name] for name in op.inputs]
                if "ring_id" in op.attrs:
                    if not self.computing.isdisjoint(op.inputs):
                        raise Fault
                    self.in_flight[op.attrs["ring_id"]].update(op.outputs)
                    results = yield self.group(op), op.attrs["ring_id"], op, operands
                else:
                    self.computing.update(op.inputs, op.outputs)
                    results = self.compute(op, operands, micro_batch)
                if len(results) != len(op.outputs):
                    raise Fault
                given_up = op.inputs if op.type in CONSUMING else ()
                spoilt = [(name, digest("given up", name)) for name in given_up]
                for name, result in (*spoilt, *zip(op.outputs, results)):
                    home = next((m for m in values.maps if name in m), values.maps[0])
                    home[name] = self.stored(name, op, result % PRIME)

    def stored(self, name, op, value):
        type = self.program.types.get(name)
        if name in self.correct_types or not name:
            correct = self.correct_types.get(name)
        else:  # a mutant's own name, which loses nothing unless it is narrower than its operand
            correct = self.program.types[op.inputs[0]] if op.type == "convert" else type
            correct = type if type.dtype == "float32" else correct
        if op.type.startswith("count_") and type.dtype == "int32":
            return value
        is_exact = type == correct or (type.shape == correct.shape and value in (0, 1))
        return value if is_exact else digest(value, type)

    def group(self, op):
        for ring in self.program.rings:
            for group in self.plan.layout.mesh.groups(ring):
                if ring.id == op.attrs["ring_id"] and self.rank in group:
                    return group
        raise Fault

    def skips(self, op, values):
        if op.type == "skip_if":
            return values[op.inputs[0]]
        past = self.step + 1 - op.attrs.get("begin", 0)
        return past > 0 and past % op.attrs["period"]

    def compute(self, op, operands, micro_batch):
        if op.key is None and op.type in ARITHMETIC:
            return [ARITHMETIC.apply(op, (self.replica, micro_batch), operands)] * (
                len(op.outputs) if op.type == "zero_bucket" else 1
            )
        if op.key is None and op.type in ON_PARTS:
            return ON_PARTS.apply(op, self.at, operands)
        if op.type == "check_finite_and_unscale":
            *gradients, _, scale = operands
            overflows = (self.step, self.rank) in ((1, 0), (3, self.program.ranks + 1))
            return [*(ratio(gradient, scale) for gradient in gradients), int(overflows)]
        if op.random:
            self.generator = digest(self.generator)
            operands = [*operands, self.generator]
        if op.type.startswith("batch_norm"):  # its statistics are written, in any order, not read
            before = dict(zip(op.inputs, operands))
            read = [
                x for n, x in before.items() if n not in self.scope or n in self.program.gradients
            ]
            return [before.get(n, 0) + digest(op.key, i, read) for i, n in enumerate(op.outputs)]
        head = (op.type, op.attrs) if op.key is None else op.key
        if op.role == "backward" and not self.gradients.isdisjoint(op.inputs):
            return self.differentiate(op, head, operands)
        return [digest(head, index, operands) for index in range(len(op.outputs))]

    def differentiate(self, op, head, operands):
        """Some linear function of the incoming gradients."""
        incoming = [x for name, x in zip(op.inputs, operands) if name in self.gradients]
        read = [(name, x) for name, x in zip(op.inputs, operands) if name not in self.gradients]
        if forward_rule_of(op.type).gradient_needs_only_shapes:
            read = [(name, x) for name, x in read if not self.program.types[name].is_float]
        others = [x for _, x in read]
        return [
            sum(x * digest(head, index, n, others) for n, x in enumerate(incoming))
            for index in range(len(op.outputs))
        ]

"""Small programs in the IR, with a backward pass and an optimizer, built without Paddle."""

import random
from collections import defaultdict

from passes.ir import BACKWARD, OPTIMIZE, ROW_SCALARS, Op, Program, State, Type
from passes.layout import resolve_mesh
from passes.planner.choose import Planner
from passes.planner.plan import make_plan


class Net:
    def __init__(self):
        self.ops, self.types, self.state, self.feeds = [], {}, {}, []

    def _value(self, name, shape, dtype="float32"):
        self.types[name] = Type(dtype, tuple(shape))
        return name

    def feed(self, *shape):
        self.feeds.append(self._value(f"x{len(self.feeds)}", shape))
        return self.feeds[-1]

    def weight(self, *shape, kind="parameter"):
        name = self._value(f"w{len(self.state)}", shape)
        self.state[name] = State(kind)
        return name

    def op(self, type, *inputs, shape=None, stage=None, dtype="float32", writes=(), **attrs):
        slots = ("x", "shape", "out") if type == "reshape" and len(inputs) > 1 else ()
        key = len(self.ops)
        shape = self.types[inputs[0]].shape if shape is None else shape
        name = self._value(f"{type}{key}", shape, dtype)
        self.ops.append(Op(type, inputs, (name, *writes), attrs, stage=stage, key=key, slots=slots))
        return name

    def dense(self, x, width, weight=None, stage=None):
        weight = weight or self.weight(self.types[x].shape[-1], width)
        return self.op("matmul", x, weight, shape=(-1, width), stage=stage)

    def chain(self, widths, marks=None):
        h = self.feed(-1, widths[0])
        for index, width in enumerate(widths[1:]):
            h = self.dense(h, width, stage=(marks or {}).get(index))
        return h

    def mean(self, x, stage=None):
        return self.op("mean", x, shape=(), stage=stage, axis=())

    def program(self, loss):
        """Each gradient op reads its forward op's inputs. The optimizer is momentum."""
        trained = [name for name, state in self.state.items() if state.kind == "parameter"]
        wanted = set(trained)
        for op in self.ops:
            wanted.update(op.outputs[:1] if wanted.intersection(op.inputs) else ())
        ops, parts, primals = list(self.ops), defaultdict(list), {}

        def add(type, inputs, outputs, role=BACKWARD, forward=None):
            ops.append(
                Op(type, tuple(inputs), tuple(outputs), {}, role, key=len(ops), forward=forward)
            )

        def part(name):
            parts[name].append(
                self._value(f"{name}@GRAD.{len(parts[name])}", self.types[name].shape)
            )
            primals[parts[name][-1]] = name
            return parts[name][-1]

        def gradient(name):
            if len(parts[name]) > 1:
                add("add_n", list(parts[name]), [part(name)])
            return parts[name][-1]

        add("full_like", [loss], [part(loss)])
        for op in reversed(self.ops):
            if parts[op.outputs[0]]:
                inputs = (*op.inputs, gradient(op.outputs[0]))
                outputs = [part(name) for name in op.inputs if name in wanted]
                add(f"{op.type}_grad", inputs, outputs, forward=op.key)
        gradients = {name: gradient(name) for name in trained if parts[name]}
        for name, total in gradients.items():
            velocity = self.weight(*self.types[name].shape, kind="optimizer")
            add("momentum_", [name, total, velocity], [name, velocity], OPTIMIZE)
        return Program(
            tuple(ops),
            {**self.types, **dict.fromkeys(ROW_SCALARS, Type("float32"))},
            tuple(self.feeds),
            self.state,
            marks=frozenset(op.stage for op in self.ops if op.stage is not None and op.stage >= 0),
            loss=loss,
            loss_gradient=parts[loss][0],
            gradients=gradients,
            primals=primals,
        )


def chain(widths, marks=None):
    net = Net()
    return net.program(net.mean(net.chain(widths, marks)))


def random_graph(seed, ops):
    """Layers of very different widths, with skips and now and then a weight that is used again."""
    rng, net = random.Random(seed), Net()
    values, weights = [net.feed(-1, 256)], {}
    values.append(net.dense(values[0], 256))
    while len(net.ops) < ops - 1:
        h, width = values[-1], rng.choice((32, 256, 256, 1024))
        alike = [v for v in values[1:-1] if net.types[v] == net.types[h]]
        draw, shape = rng.random(), (net.types[h].shape[-1], width)
        if draw < 0.2 and alike:
            values.append(net.op("add", h, rng.choice(alike)))
        elif draw < 0.4:
            values.append(net.op("gelu", h))
        else:
            if shape not in weights or rng.random() < 0.8:
                weights[shape] = net.weight(*shape)
            values.append(net.dense(h, width, weights[shape]))
    return net.program(net.mean(values[-1]))


def planner_for(graph, settings, timings=None, world_size=None):
    return Planner(graph, settings, _mesh(graph, settings, world_size), timings)


def plan_for(graph, settings, world_size=None):
    return make_plan(graph, settings, _mesh(graph, settings, world_size))


def _mesh(graph, settings, world_size):
    """One replica, unless a world size is given."""
    one = settings.pipeline_degree or len(graph.marks)
    return resolve_mesh(graph.marks, settings, world_size or one)

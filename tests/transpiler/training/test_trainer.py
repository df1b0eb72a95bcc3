"""The trainer in a world of one, where the stages take turns, against eager training."""

import collections
import dataclasses
import types

import numpy as np
import paddle
import pytest
from paddle import nn

import transpiler
from passes.errors import FeedError
from tests.support import layers
from tests.support.layers import LanguageModel, Net, assert_trains_as_eager, built, tokens, vectors
from transpiler.runtime.pipeline import Pipeline

pytestmark = pytest.mark.filterwarnings("error::transpiler.TranspileWarning")


@pytest.fixture(autouse=True)
def eager_mode():
    paddle.disable_static()


def grouped(kind, **settings):
    def make(model):
        first, rest = model.parameters()[:2], model.parameters()[2:-1]  # and one is left out
        own = {"learning_rate": 0.1, "weight_decay": 0.5, "grad_clip": nn.ClipGradByValue(0.05)}
        return kind(0.1, parameters=[{"params": first}, {"params": rest, **own}], **settings)

    return make


def stepped(model):
    optimizer = layers.adamw(model)
    layers.eager_step(model, optimizer, vectors(5))
    return optimizer


def stepped_rprop(model):
    optimizer = paddle.optimizer.Rprop(0.01, parameters=model.parameters())
    layers.eager_step(model, optimizer, vectors(5))
    return optimizer


def loaded(model):
    optimizer = layers.adamw(model)
    optimizer.set_state_dict(stepped(model).state_dict())
    if not optimizer._accumulators:  # Paddle's eager step wants the numbers of the next optimizer
        holder = optimizer._accumulators_holder
        optimizer._accumulators_holder = {key[:-1] + "1": each for key, each in holder.items()}
    return optimizer


def lamb(model):
    spared = model.b.weight.name
    return paddle.optimizer.Lamb(
        0.05,
        0.5,
        parameters=model.parameters(),
        exclude_from_weight_decay_fn=lambda p: p.name == spared,
    )


OPTIMIZERS = [grouped(paddle.optimizer.Momentum), grouped(paddle.optimizer.AdamW, epsilon=1e-3)]
OPTIMIZERS += [grouped(paddle.optimizer.Adamax, epsilon=1e-3), stepped_rprop]


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS, stepped, loaded, lamb])
def test_an_optimizer_acts_as_in_eager_mode(optimizer):
    def make():
        net = Net(unused=nn.Linear(4, 4))
        net.b = nn.Linear(4, 4, paddle.ParamAttr(learning_rate=0.3, need_clip=False))
        net.a.bias.stop_gradient = True
        return net

    assert_trains_as_eager(make, optimizer=optimizer)


def test_what_the_script_changes_between_steps_takes_effect():
    def make():
        config = types.SimpleNamespace(factor=1.0)
        middle = lambda net, h: net.b(h) * net.config.factor * net.table  # noqa: E731
        return Net(middle, config=config, table=paddle.ones([4]))

    def between(model, optimizer, step):
        if step == 0:
            model.config.factor = 2.0
            optimizer.set_lr(0.03)
        elif step == 1:
            model.table.set_value(paddle.arange(4.0))
        else:
            model.a.weight.stop_gradient = True

    assert_trains_as_eager(make, between=between, steps=4)


def test_settings_of_a_parameter_may_change_between_steps():
    def between(model, optimizer, step):
        model.b.weight.need_clip = bool(step)

    assert_trains_as_eager(Net, optimizer=layers.adamw, between=between)


def test_a_hook_that_comes_after_parallelize_is_called():
    def between(model, optimizer, step):
        if step == 0:
            model.b.weight.register_hook(lambda gradient: gradient / gradient.norm())

    assert_trains_as_eager(Net, between=between)


def test_the_planner_takes_its_rows_from_the_example():
    def planned(rows, **options):
        trainer = transpiler.parallelize(*built(Net), vectors(0, rows), **options)
        return Pipeline.find(trainer).compiled.plan.costs.memory

    assert planned(64, accumulate_steps=2) == planned(2, micro_batch_size=32) > planned(2)


def test_a_list_of_optimizers():
    def pair(model):
        groups = [{"params": [each]} for each in model.a.parameters()]
        rate, rest = paddle.optimizer.lr.StepDecay(0.1, 1), model.parameters()[2:]
        return paddle.optimizer.Momentum(rate, parameters=groups), paddle.optimizer.SGD(0.1, rest)

    reference, eager = built(Net, pair)
    model, given = built(Net, pair)
    trainer = transpiler.parallelize(model, given, vectors(0), cuts=["c"], accumulate_steps=2)
    for step in range(2):
        trainer.step(vectors(step))
        layers.eager_loss(reference, vectors(step)).backward()
        for optimizer in eager:
            optimizer.step()
            optimizer.clear_grad()
        for first, second in (eager, given):
            first._learning_rate.step()
            second.set_lr(0.3)
    layers.assert_same_weights(transpiler.state_dict(trainer), layers.weights_of(reference))


def test_lengths_vary_and_predict_returns_the_models_own_result(caplog):
    trainer, reference = assert_trains_as_eager(LanguageModel, tokens, layers.adamw)
    for length in range(2, 12):
        trainer.evaluate(tokens(0, length=length))
    assert not caplog.records  # one trace serves them all
    batch = tokens(7, rows=5, length=4)
    loss, logits = trainer.predict(batch)
    wanted = layers.eager_result(reference, batch)
    np.testing.assert_allclose(loss, wanted[0].numpy(), 1e-4)
    np.testing.assert_allclose(logits, wanted[1].numpy(), atol=1e-5)
    result = trainer.predict({"tokens": paddle.to_tensor(batch["tokens"])})
    np.testing.assert_allclose(result["logits"], logits, atol=1e-5)


def test_a_loop_over_the_length_is_traced_for_each_length():
    def loss(model, batch):
        x = model.table(batch["tokens"])
        return sum(x[:, index].square().mean() * index for index in range(x.shape[1])) + x.mean()

    assert_trains_as_eager(LanguageModel, tokens, loss=loss, pipeline_degree=1)


@dataclasses.dataclass
class Output:
    loss: object
    rest: object


def test_inference_alone_with_nested_batches_and_results():
    pair = collections.namedtuple("pair", "hidden note")

    class Model(Net):
        def forward(self, parts, scale):
            hidden = self.b(self.a(parts["x"])) * scale
            return Output(None, pair(hidden, "text"))

    model, x = Model(), vectors(0)[0]
    trainer = transpiler.parallelize(model, None, ({"x": x}, 2), cuts=["b"], accumulate_steps=3)
    for scale in (2, 3):
        result, wanted = (
            trainer.predict(({"x": x}, scale)),
            model({"x": paddle.to_tensor(x)}, scale),
        )
        assert result.loss is None and result.rest.note == "text"
        np.testing.assert_allclose(result.rest.hidden, wanted.rest.hidden.numpy(), atol=1e-6)
    with pytest.raises(transpiler.TranspileError, match="no optimizer"):
        trainer.step((x,))


def test_dropout_follows_the_scripts_mode():
    model = Net(lambda net, h: net.drop(net.b(h)), drop=nn.Dropout(0.5)).eval()
    frozen = paddle.optimizer.SGD(0.0, model.parameters())
    trainer = transpiler.parallelize(model, frozen, vectors(0))
    wanted = pytest.approx(float(layers.eager_loss(model, vectors(0))))
    assert trainer.step(vectors(0)) == wanted
    model.train()
    assert len({trainer.step(vectors(0)) for _ in range(3)}) == 3
    assert trainer.evaluate(vectors(0)) == wanted and model.training


def test_an_evaluation_forces_no_more_than_eval_does():
    model = Net(lambda net, h: nn.functional.dropout(net.b(h), 0.5, training=True))
    trainer = transpiler.parallelize(model, None, vectors(0))
    assert len({trainer.evaluate(vectors(0)) for _ in range(3)}) == 3


def test_a_model_in_evaluation_mode_keeps_its_statistics_in_a_step():
    assert_trains_as_eager(lambda: Net(lambda net, h: net.norm(h), norm=nn.BatchNorm1D(4)).eval())


def test_the_users_own_eval_changes_weights_for_that_call_alone():
    class Merging(Net):
        def eval(self):
            self.b.weight.set_value(self.b.weight * 2)
            return super().eval()

    trainer, reference = assert_trains_as_eager(Merging)
    assert np.allclose(transpiler.state_dict(trainer)["b.weight"] * 2, reference.b.weight, 1e-3)


def test_predict_takes_tensors_out_of_any_object():
    class Cache:
        def __init__(self, keys):
            self.layers = [types.SimpleNamespace(keys=keys)]

    class Model(Net):
        def forward(self, x, hides=False):
            hidden = self.a(x)
            return (hidden, lambda: hidden) if hides else Cache(hidden)

    model, x = Model(), vectors(0)[0]
    trainer = transpiler.parallelize(model, None, (x,), accumulate_steps=2)
    found = trainer.predict((x,)).layers[0].keys
    np.testing.assert_allclose(found, model.a(paddle.to_tensor(x)).numpy(), atol=1e-6)
    with pytest.raises(FeedError, match="returns a function with tensors"):
        trainer.predict((x, True))


def test_a_class_with_no_module():
    assert_trains_as_eager(type("Made", (Net,), {"__module__": None}))


def test_a_sublayer_keeps_the_mode_that_it_was_given():
    assert_trains_as_eager(lambda: Net(lambda net, h: net.norm(h), norm=nn.BatchNorm1D(4).eval()))


def test_a_data_loaders_batches():
    x, y = vectors(0)
    model, optimizer = built(Net)
    (batch,) = paddle.io.DataLoader(
        paddle.io.TensorDataset([*map(paddle.to_tensor, (x, y))]), batch_size=8
    )
    trainer = transpiler.parallelize(model, optimizer, batch, accumulate_steps=2)
    assert float(layers.eager_loss(model, (x, y))) == pytest.approx(trainer.step(batch))


def test_a_lazy_parameter_depends_on_the_seed_and_its_key_alone():
    def start(seed, **more):
        paddle.seed(seed)
        with paddle.LazyGuard():
            model = Net(**{name: make() for name, make in more.items()})
        return transpiler.state_dict(transpiler.parallelize(model, None, vectors(0)))

    first, second = start(1), start(1, another=lambda: nn.Linear(3, 3))
    assert np.array_equal(first["b.weight"], second["b.weight"]) and first["b.weight"].std() > 0.1
    assert not np.array_equal(first["b.weight"], first["a.weight"])
    assert not np.array_equal(first["b.weight"], start(2)["b.weight"])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"example": vectors(0)[0]}, "Give a tuple"),
        ({"example": vectors(0)[:1]}, r"loss is float32\[8,1\]"),
        (
            {"example": (vectors(0)[0], vectors(2)[1])},
            r"(?s)layers.py:\d+: .*eager mode too.*mismatch",
        ),
        ({"cuts": ["bb"]}, "not the path.*nearest are: b"),
        ({"cuts": ["c", "b"]}, "does not begin after 'c'"),
        ({"cuts": "b"}, "list of paths"),
        ({"cuts": ["b"], "pipeline_degree": 3}, "makes 2 stages"),
        ({"recompute": True, "checkpoints": ["z"]}, "checkpoints has 'z'"),
        (
            {"optimizer": lambda model: paddle.optimizer.LBFGS(parameters=model.parameters())},
            "closure",
        ),
        ({"eager": ["bb"]}, "eager has 'bb'.*nearest are: b"),
        ({"eager": "b"}, "list of sublayers"),
        ({"accumulate_steps": 10**9}, "past the limit"),
        ({"colour": 1}, "Unknown option"),
    ],
)
def test_bad_arguments_are_named(change, words):
    options = dict(change)
    model, optimizer = built(options.pop("model", Net), options.pop("optimizer", layers.sgd))
    with pytest.raises(transpiler.TranspileError, match=words):
        transpiler.parallelize(model, optimizer, options.pop("example", vectors(0)), **options)


def test_a_bad_batch_changes_nothing():
    model, optimizer = built(Net)
    trainer = transpiler.parallelize(model, optimizer, vectors(0))
    x, y = vectors(0)
    for bad in [(x[:, :3], y), (x[:0], y[:0]), (x.astype(str), y)]:
        with pytest.raises(FeedError):
            trainer.step(bad)
    assert float(layers.eager_loss(built(Net)[0], (x, y))) == pytest.approx(trainer.step((x, y)))


def test_level_o2_trains_a_layer_and_predicts_in_float32():
    (model, optimizer), (twin, its_optimizer) = built(LanguageModel), built(LanguageModel)
    configs = {"use_pure_bf16": True, "use_pure_fp16": True}
    options = {"pipeline_degree": 2, "accumulate_steps": 2, "amp": True, "amp_configs": configs}
    trainer = transpiler.parallelize(model, optimizer, tokens(0), **options)
    for batch in map(tokens, range(3)):
        wanted = layers.eager_step(twin, its_optimizer, batch)
        assert trainer.step(batch) == pytest.approx(wanted, rel=0.01)
    inputs = {"tokens": tokens(4)["tokens"]}
    logits, expected = (
        each["logits"] for each in (trainer.predict(inputs), layers.eager_result(twin, inputs))
    )
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, expected.numpy(), atol=0.05 * float(expected.abs().max()))

"""AMP, gradient merge, local SGD and fp16_allreduce on real ranks, against plain Paddle."""

from dataclasses import replace
from functools import partial

import numpy as np
import paddle
import pytest

from tests.support import models as m
from tests.support.harness import Case, assert_copies_agree, assert_matches, started, train, under
from transpiler.runtime.pipeline import Pipeline


def amp(**configs):
    return {"amp": True, "amp_configs": {"use_pure_bf16": True, **configs}}


def merge(k_steps, avg=True):
    return {"gradient_merge": True, "gradient_merge_configs": {"k_steps": k_steps, "avg": avg}}


def local(k_steps, begin_step):
    return {"localsgd": True, "localsgd_configs": {"k_steps": k_steps, "begin_step": begin_step}}


def momentum():
    return paddle.optimizer.Momentum(0.1)


def adam():
    clip = paddle.nn.ClipGradByGlobalNorm(0.3)
    return paddle.optimizer.Adam(0.01, epsilon=1e-2, grad_clip=clip)


def poisoned(rng, rows, step):
    """Tanh hides one infinite input from the loss, so only the first weight's gradient is NaN."""
    feed = m.vectors(rng, rows, step)
    if step == 2:
        feed["x"][-1, 0] = np.inf
    return feed


def loss_scale(run):
    pipeline = Pipeline.find(run.main)
    return {"scale": np.array(pipeline.here.scope.find_var("@loss_scale").get_tensor())}


def joined(case, *updates):
    """The case for plain Paddle, in which each step takes the batches of several."""

    def data(rng, rows, step):
        feeds = [case.feed(each) for each in updates[step]]
        return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}

    return replace(case, data=data, rows=(0,) * len(updates), after=None)


def assert_close(weights, reference, tolerance=1e-3):
    assert weights.keys() == under("after", reference).keys()
    for name, weight in weights.items():
        move = np.linalg.norm(reference[f"after/{name}"] - reference[f"before/{name}"])
        assert np.linalg.norm(weight - reference[f"after/{name}"]) <= tolerance * move + 1e-6, name


chain = partial(m.chain, 2)
model = partial(m.language_model, 2, tied=True)
# Nothing is cast, so the steps that are not skipped are exact.
SCALING = amp(custom_black_list=["matmul_v2"], decr_every_n_nan_or_inf=1, incr_every_n_steps=2)
BF16 = [
    Case("bf16", model, m.tokens, replicas=2, strategy=amp()),
    Case("bf16-zbh1", model, m.tokens, schedule="ZBH1", strategy={**amp(), "recompute": True}),
    Case("bf16-zbv", partial(m.language_model, 4), m.tokens, schedule="ZBV", strategy=amp()),
]
four_steps = partial(Case, build=chain, data=m.vectors, replicas=2, rows=(4,) * 4)
OVERFLOW = four_steps("overflow", data=poisoned, optimizer=adam, strategy=SCALING, after=loss_scale)
MEAN = four_steps("mean", optimizer=adam, rows=(4,) * 5, strategy=merge(2))
SUM = four_steps("sum", replicas=1, strategy=merge(4, avg=False))
TOGETHER = replace(
    OVERFLOW, name="together", rows=(4,) * 6, strategy={**SCALING, **merge(2), "sharding": True}
)
LOCAL = [
    four_steps("local", optimizer=momentum, rows=((3, 5),) * 6, strategy=local(3, 2)),
    Case("local-tied", model, m.tokens, replicas=2, strategy=local(2, 0)),
]
HALF_WIRE = four_steps("fp16-allreduce", strategy={"fp16_allreduce": True})
CASES = [*BF16, OVERFLOW, MEAN, SUM, TOGETHER, *LOCAL, HALF_WIRE]


@pytest.mark.parametrize(
    ("case", "tolerance"), [*((c, 0.1) for c in BF16), (HALF_WIRE, 2e-3)], ids=str
)
def test_16_bits_come_close_to_float32(case, tolerance, trained):
    reference = assert_matches(case, trained(case), tolerance)
    with pytest.raises(AssertionError):  # so they were used
        assert_close(assert_copies_agree(case, trained(case)), reference, 1e-5)


def test_an_overflow_on_one_rank_skips_the_step_on_all(trained):
    results = trained(OVERFLOW)
    assert all(np.isfinite(result["2/loss"]) for result in results)
    assert_close(assert_copies_agree(OVERFLOW, results), train(joined(OVERFLOW, [0], [1], [3])))
    np.testing.assert_allclose([result["scale"] for result in results], 32768 * 2 * 0.8)


def test_gradient_merge_updates_with_the_mean_of_full_windows(trained):
    assert_close(assert_copies_agree(MEAN, trained(MEAN)), train(joined(MEAN, [0, 1], [2, 3])))


def test_gradient_merge_can_update_with_the_sum(trained):
    reference = replace(joined(SUM, range(4)), optimizer=lambda: paddle.optimizer.SGD(4 * 0.1))
    assert_close(assert_copies_agree(SUM, trained(SUM)), train(reference))


def test_an_overflow_drops_its_whole_window_and_no_more(trained):
    results = trained(TOGETHER)
    assert_close(assert_copies_agree(TOGETHER, results), train(joined(TOGETHER, [0, 1], [4, 5])))
    np.testing.assert_allclose([result["scale"] for result in results], 32768 * 0.8)


@pytest.mark.parametrize(("case", "averaged"), [(LOCAL[0], (1, 2, 5)), (LOCAL[1], (2,))], ids=str)
def test_local_sgd_averages_on_paddles_steps(case, averaged, trained):
    """Both cases end between two averages, so each replica has weights of its own."""
    with started(case) as first:
        scopes = [paddle.static.global_scope()]
        before = {f"before/{name}": weight for name, weight in first.weights().items()}
        with started(case) as second:
            scopes.append(paddle.static.global_scope())
            copies = {n: [s.find_var(n).get_tensor() for s in scopes] for n in first.parameters}
            for step in range(len(case.rows)):
                for replica, run in enumerate((first, second)):
                    run.executor.run(run.main, case.feed(step, replica), scope=scopes[replica])
                for pair in copies.values() if step + 1 in averaged else ():
                    mean = (np.array(pair[0]) + np.array(pair[1])) / 2
                    for tensor in pair:
                        tensor.set(mean, paddle.CPUPlace())
    for replica in range(2):
        own = trained(case)[2 * replica :][:2]
        after = {f"after/{name}": np.array(pair[replica]) for name, pair in copies.items()}
        assert_close(assert_copies_agree(replace(case, replicas=1), own), before | after)

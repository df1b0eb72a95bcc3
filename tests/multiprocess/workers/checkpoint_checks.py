"""The ranks' side of test_checkpoints.py: `python checkpoint_checks.py FOLDER CHECK...`."""

import contextlib
import multiprocessing
import os
import resource
import signal
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file

import transpiler
from passes.errors import CheckpointError
from tests.support import models
from tests.support.checkpointing import (
    after,
    assert_close,
    assert_equal,
    case,
    noisy,
    scope_of,
    tied,
)
from transpiler import fleet, load_checkpoint, save_checkpoint, set_state_dict, state_dict
from transpiler.checkpoint import folder as files
from transpiler.checkpoint import loading
from transpiler.checkpoint.manifest import read_manifest

SHARDING = {"sharding": True, "sharding_configs": {"stage": 1}}
LOCAL_SGD = {"localsgd": True, "localsgd_configs": {"k_steps": 4}}
AMP = {"amp": True, "amp_configs": {"use_pure_bf16": True, "incr_every_n_steps": 2}}
MERGE = {"gradient_merge": True, "gradient_merge_configs": {"k_steps": 2}}


def laid_out(ranks, build=models.chain, data=models.vectors, **settings):
    """On all the job's ranks, with 16 rows in all."""
    replicas = fleet.worker_num() // ranks
    options = {"pipeline_degree": ranks, "chunks": 2 // ranks}
    settings.setdefault("schedule", "1F1B" if ranks == 2 else "VPP")
    rows = (16 // replicas,) * 6
    return case(build, data, ranks=ranks, replicas=replicas, rows=rows, options=options, **settings)


def running(of, steps=0):
    return after(steps, of, fleet.worker_index())


def on_last_rank(value, otherwise):
    return value if fleet.worker_index() == fleet.worker_num() - 1 else otherwise


def with_expert():
    with models.on(0):
        h = models.dense(models.features())
    with models.on(1):
        expert = paddle.nn.Linear(models.WIDTH, models.WIDTH)
        expert.weight.is_distributed = True
        return models.classify(expert(h))


def same_layout_is_bit_identical(parent):
    for number, same in enumerate(
        [
            laid_out(2, noisy, seed_by_rank=True, strategy=SHARDING | AMP | MERGE),
            laid_out(1, noisy, strategy=LOCAL_SGD),
            laid_out(1, with_expert, seed_by_rank=True),
        ]
    ):
        folder = parent / str(number)
        with running(same, 3) as run:
            save_checkpoint(folder, run.main)
            run.step(3), run.step(4)
            expected = scope_of()
        with running(replace(same, seed_by_rank=False)) as run:
            paddle.seed(os.getpid())
            load_checkpoint(folder, run.main)
            run.step(3), run.step(4)
            assert_equal(scope_of(), expected)


def moves_between_layouts(folder):
    """One step under each, after the test's step in one process and before its next."""
    for ranks, settings in [
        (2, {}),
        (1, {"strategy": SHARDING}),
        (2, {"strategy": SHARDING, "schedule": "ZBH1", "micro_batches": 4}),
        (1, {"strategy": SHARDING}),
    ]:
        with running(laid_out(ranks, tied, models.tokens, **settings)) as run:
            step, _ = load_checkpoint(folder, run.main)
            run.step(step)
            save_checkpoint(folder, run.main)


def replicas_without_local_sgd_start_equal(folder):
    with running(laid_out(1, strategy=LOCAL_SGD), 3) as run:
        save_checkpoint(folder, run.main)
        first, *_, last = transpiler.world().all_gather(run.weights())
        assert (first["linear_0.w_0"] != last["linear_0.w_0"]).any()
    with running(laid_out(1)) as run:
        load_checkpoint(folder, run.main)
        assert_equal(run.weights(), first)


def refusals_reach_all_ranks(folder):
    def refused(message, call, *arguments):
        with pytest.raises(CheckpointError, match=message):
            call(*arguments)
        assert_equal(scope_of(), before)

    with running(laid_out(2), 1) as run:
        save_checkpoint(folder, run.main)
        saved, weights = sorted(folder.rglob("*")), state_dict(run.main)
        run.step(1)
        before, other = scope_of(), on_last_rank(folder / "other", folder)
        refused("On rank .*not JSON", save_checkpoint, folder, run.main, on_last_rank({1}, None))
        refused("same folder", save_checkpoint, other, run.main)
        refused("same checkpoint", load_checkpoint, other, run.main, True)
        refused("missing", set_state_dict, run.main, on_last_rank({}, weights))
        # The kernel fails writes past this limit, as it does on a full disk.
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, on_last_rank((2000, limits[1]), limits))
        try:
            refused("On rank .*too large.*still whole", save_checkpoint, folder, run.main)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert sorted(folder.rglob("*")) == saved
        assert load_checkpoint(folder, run.main).step == 1
        assert_equal(state_dict(run.main), weights)
        run.step(1)
        if fleet.is_first_worker():
            saved[-1].write_bytes(saved[-1].read_bytes()[:-4] + b"\0\0\0\1")
        refused("altered", load_checkpoint, folder, run.main)
    with running(laid_out(2, noisy)) as run:
        before = scope_of()
        refused("another model|this model does not have", save_checkpoint, folder, run.main)
    with running(laid_out(1, with_expert), 1) as run:
        save_checkpoint(folder / "expert", run.main)
    with running(laid_out(2, with_expert)) as run:
        before = scope_of()
        refused("is_distributed", load_checkpoint, folder / "expert", run.main)


def a_stop_request_on_one_rank_reaches_all(folder):
    here = transpiler.world()
    assert not here.stop_requested()
    if on_last_rank(True, False):
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGUSR1)
    assert here.stop_requested() and here.stop_requested()
    worker = multiprocessing.get_context("fork").Process(
        target=signal.raise_signal, args=[signal.SIGTERM]
    )
    worker.start()
    worker.join()
    assert worker.exitcode == -signal.SIGTERM


def only_whole_and_finite_steps_are_saved(folder):
    for strategy in (SHARDING, AMP):
        with running(laid_out(2, noisy, strategy=strategy), 1) as run:
            save_checkpoint(folder, run.main)
            before, feed = run.weights(), run.case.feed(1, run.replica)
            feed["x"][0, 0] = np.nan
            run.executor.run(run.main, feed)
            if strategy is AMP:
                assert_equal(run.weights(), before)
            else:
                with pytest.raises(CheckpointError, match=r"made `batch_norm.* NaN or infinite"):
                    save_checkpoint(folder, run.main)
            assert load_checkpoint(folder, run.main).step == 1
            if on_last_rank(True, False):
                run.scheduler.step()
            with pytest.raises(CheckpointError, match=r"scheduler at 1, but rank . at .* at 2"):
                save_checkpoint(folder, run.main)


def loads_agree_beside_a_rival_save(folder):
    """A rival commits after the first rank has looked, and before the last one does."""
    with running(laid_out(2)) as run:
        save_checkpoint(folder, run.main)
        run.step(0)
        save_checkpoint(folder / "rival", run.main)
        expected, pinned, looks = run.weights(), loading.pinned, []
        run.step(1)

        @contextlib.contextmanager
        def overtaken(path):
            looks.append(path)
            with pinned(path) as manifest:
                if len(looks) == 1:
                    transpiler.world().barrier()
                    if on_last_rank(True, False):
                        for each in sorted((folder / "rival").iterdir(), reverse=True):
                            each.replace(folder / each.name)
                        manifest = read_manifest(path)
                yield manifest

        with mock.patch.object(loading, "pinned", overtaken):
            assert load_checkpoint(folder, run.main).step == 1
        assert_equal(run.weights(), expected)


def weights_and_norm_are_those_of_one_process(folder):
    of = laid_out(2, tied, models.tokens, optimizer=lambda: paddle.optimizer.SGD(1.0))
    with after(0, of, rank=None) as plain:
        start = plain.weights()
        plain.step(0)
        end = plain.weights()
    with running(of, 1) as run:
        norm = np.sqrt(sum(((end[name] - start[name]) ** 2).sum() for name in end))
        assert transpiler.last_step(run.main).grad_norm == pytest.approx(norm, 1e-5)
        assert_close(state_dict(run.main), end)
        replica, stage = divmod(fleet.worker_index(), 2)
        assert tuple(transpiler.layout(run.main)) == (replica, [stage], of.replicas)
        held = list(run.weights())
        set_state_dict(run.main, start)
        assert_equal(run.weights(), {name: start[name] for name in held})
        with pytest.raises(CheckpointError, match=r"different values for `embedding_0.w_0`"):
            set_state_dict(run.main, end if stage else start)
        save_checkpoint(folder, run.main)
        # Each tensor is stored once, by a rank that holds it.
        stored = [name for file in folder.rglob("*.safetensors") for name in load_file(file)]
        assert sorted(stored) == sorted([*start, "learning_rate_0"])
        (own,) = folder.rglob(f"rank-{fleet.worker_index()}-*")
        assert set() < load_file(own).keys() <= scope_of().keys()


def norm_counts_every_replicas_own_parameter(folder):
    with running(laid_out(1, with_expert, optimizer=lambda: paddle.optimizer.SGD(1.0))) as run:
        start = run.weights()
        run.step(0)
        squares = {name: ((start[name] - w) ** 2).sum() for name, w in run.weights().items()}
        experts = transpiler.world().reduce_sum(squares.pop("linear_1.w_0"))
        norm = np.sqrt(sum(squares.values()) + experts)
        assert transpiler.last_step(run.main).grad_norm == pytest.approx(norm, 1e-5)


def buffers_are_broadcast_or_averaged(folder):
    mean = "batch_norm1d_0.w_1"
    apart = laid_out(1, noisy)
    with running(replace(apart, options={**apart.options, "whole_batch": False})) as run:
        for reduce in (False, True):
            run.step(0)
            means = transpiler.world().all_gather(run.weights()[mean])
            assert (means[0] != means[1]).all()
            transpiler.sync_buffers(run.main, reduce=reduce)
            expected = np.mean(means, 0, "float64").astype("float32") if reduce else means[0]
            np.testing.assert_array_equal(run.weights()[mean], expected)


def paddle_never_saves_a_part(folder):
    static, folder = paddle.static, folder / str(fleet.worker_index())
    with running(laid_out(2), 1) as run:
        main, loss, path = run.main, run.values["loss"], str(folder / "model")
        inputs = [op.result(0) for op in main.global_block().ops if op.name() == "pd_op.data"]

        def save_for_inference():
            static.save_inference_model(path, inputs, [loss], run.executor, program=main)

        for call in [
            lambda: static.save(main, path),
            lambda: static.save(main.clone(), path),
            lambda: static.save_vars(run.executor, str(folder), main),
            lambda: static.save_vars(run.executor, path, vars=main.global_block().all_parameters()),
            main.state_dict,
            save_for_inference,
        ]:
            with pytest.raises(CheckpointError, match=r"only a part of the model.*save_checkpoint"):
                call()
        assert not [file for file in folder.rglob("*") if file.is_file()]

        weights = state_dict(main)  # the way out, as in docs/checkpoints.md
        with static.scope_guard(scope := static.Scope()):
            for name, array in weights.items():
                scope.var(name).get_tensor().set(array, paddle.CPUPlace())
            save_for_inference()
        with static.scope_guard(static.Scope()):
            static.load_inference_model(path, run.executor)
            assert_equal({name: scope_of()[name] for name in weights}, weights)


def paddle_loads_each_ranks_share(folder):
    path = str(folder / f"model{fleet.worker_index()}")
    for ranks, strategy in [(2, {}), (1, SHARDING)]:
        of = laid_out(ranks, optimizer=lambda: paddle.optimizer.Adam(0.01), strategy=strategy)
        with after(2, of, rank=None) as plain:
            paddle.static.save(plain.main, path)
            tensors, saved = plain.main.state_dict(), scope_of()
            plain.step(2)
            expected = plain.weights()
        for load in [
            lambda main: paddle.static.load(main, path),
            lambda main: paddle.static.set_program_state(main, saved),  # noqa: B023
        ]:
            with running(of) as run:
                held = scope_of().keys()
                load(run.main)
                assert scope_of().keys() == held
                run.step(2)
                assert_close(state_dict(run.main), expected)
                with pytest.raises(CheckpointError, match="has shape"):
                    paddle.static.set_program_state(run.main, {"linear_0.w_0": np.zeros(3)})
        with running(of) as run:
            run.main.set_state_dict(tensors, paddle.static.global_scope())
            assert_close(state_dict(run.main), expected)


def killed_in_mid_save(folder):
    with running(laid_out(2), 1) as run:
        save_checkpoint(folder, run.main)
        run.step(1)
        files.flush = on_last_rank(lambda path: os.kill(os.getpid(), signal.SIGKILL), files.flush)
        save_checkpoint(folder, run.main)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    fleet.init(is_collective=True)
    for check in sys.argv[2:]:
        globals()[check](Path(sys.argv[1]) / check)
        print(f"passed {check}", flush=True)

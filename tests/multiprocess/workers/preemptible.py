"""A long job's loop, under one of several layouts: `python preemptible.py FOLDER LAYOUT STEPS`."""

import sys
import warnings

import paddle

import transpiler
from tests.support import models
from tests.support.checkpointing import after, case
from transpiler import fleet

ROWS = 16
SHARDING = {"sharding": True}
LAYOUTS = [
    (2, "1F1B", {}),
    (1, "VPP", SHARDING),
    (2, "ZBH1", SHARDING),
    (4, "1F1B", {}),
    (1, "VPP", {}),
]


def unmarked():
    return models.language_model(None, layers=2, tied=True)


def optimizer():
    rate = paddle.optimizer.lr.ExponentialDecay(0.005, 0.995)
    return paddle.optimizer.AdamW(rate, epsilon=1e-3, weight_decay=0.1)


def laid_out(steps, ranks=1, schedule="1F1B", strategy=None, replicas=1):
    options = {"pipeline_degree": ranks, "chunks": max(2 // ranks, 1)}
    layout = {"ranks": ranks, "replicas": replicas, "schedule": schedule, "options": options}
    rows = (ROWS // replicas,) * steps
    return case(unmarked, models.tokens, optimizer, rows=rows, strategy=strategy or {}, **layout)


def main(folder, layout, steps):
    warnings.simplefilter("ignore")
    fleet.init(is_collective=True)
    ranks, schedule, strategy = LAYOUTS[layout]
    of = laid_out(steps, ranks, schedule, strategy, fleet.worker_num() // ranks)
    with after(0, of, fleet.worker_index()) as run:
        start = transpiler.load_checkpoint(folder, run.main, missing_ok=True).step
        transpiler.world().stop_requested()
        print(f"resumed at {start}.")
        for step in range(start, steps):
            run.step(step)
            stop = transpiler.world().stop_requested()
            if stop or step % 2 or step + 1 == steps:
                transpiler.save_checkpoint(folder, run.main)
                print(f"saved {step + 1}.")
            if stop:
                return


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))

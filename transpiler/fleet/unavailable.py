"""The names of Paddle's fleet that have no meaning here, each with what to use instead."""

from typing import Any, NoReturn

from passes.errors import TranspileError
from transpiler.compat.idioms import MissingAttribute

_CALLS = {
    "init_server run_server server_index init_coordinator make_fl_strategy get_fl_client shrink "
    "set_date print_table_stat save_cache_model save_cache_table save_one_table load_one_table "
    "save_dense_params check_save_pre_patch_done": (
        "It belongs to parameter-server mode. Remove the call: every rank is a worker."
    ),
    "DatasetBase InMemoryDataset QueueDataset FileInstantDataset BoxPSDataset "
    "MultiSlotDataGenerator MultiSlotStringDataGenerator": (
        "It feeds train_from_dataset, which PIR lacks. Give the batches of a paddle.io.DataLoader "
        "to executor.run(main, feed=batch)."
    ),
    "save_persistables": "On every rank, call transpiler.save_checkpoint(directory, main).",
    "load_model": "On every rank, call transpiler.load_checkpoint(directory, main).",
    "save_inference_model": (
        "A rank holds only its own stages. Call transpiler.save_checkpoint on every rank, make a "
        "weights file with `transpiler export`, and load it into the model in one process for "
        "paddle.static.save_inference_model."
    ),
    "load_inference_model": "Use paddle.static.load_inference_model.",
    "get_hybrid_communicate_group HybridCommunicateGroup CommunicateTopology": (
        "transpiler.layout(main) gives this rank's replica and stages, and transpiler.world() "
        "has collectives."
    ),
    "distributed_model": (
        "Give the model as it is to transpiler.parallelize(model, optimizer, example, "
        "strategy=strategy), and train with the trainer's step."
    ),
    "distributed_scaler": "Set strategy.amp = True, which scales the loss by itself.",
    "collective_perf": "`transpiler plan` predicts a step, and transpiler.last_step measures one.",
    "Fleet": "Call the functions of the module itself, as in fleet.init(is_collective=True).",
}
_MODULES = {
    "auto": "To cut a model automatically, give distributed_optimizer a pipeline_degree.",
    "meta_parallel": "Mark stages with paddle.static.device_guard, in a static graph.",
    "fleet": _CALLS["Fleet"],
}
_INSTEAD = {name: advice for names, advice in _CALLS.items() for name in names.split()}


def unavailable(name: str) -> Any:
    """Refuses a call only when it is made, so that a script may import names that it never uses."""
    if name in _MODULES:
        raise MissingAttribute(f"fleet.{name} is not supported. {_MODULES[name]}")
    if name not in _INSTEAD:
        raise AttributeError(f"module 'transpiler.fleet' has no attribute {name!r}")

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise TranspileError(f"fleet.{name} is not supported. {_INSTEAD[name]}")

    return refuse

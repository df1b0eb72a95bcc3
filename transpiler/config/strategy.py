"""Reads Paddle's `DistributedStrategy` into keyword options, and refuses what it cannot honour."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from passes.errors import TranspileError
from passes.schema import options_in
from passes.settings import Settings
from transpiler.config.graph_values import value_of

# These tune how Paddle's own runtime goes about its work. They change no result.
_HARMLESS = (
    "sync_nccl_allreduce nccl_comm_num use_hierarchical_allreduce "
    "hierarchical_allreduce_inter_nranks fuse_grad_size_in_TFLOPS fuse_grad_size_in_num "
    "fuse_grad_merge last_comm_group_size_MB find_unused_parameters without_graph_optimization "
    "calc_comm_same_stream cudnn_exhaustive_search conv_workspace_size_limit "
    "cudnn_batchnorm_spatial_persistent pipeline_configs.p2p_cache_shape "
    "pipeline_configs.enable_partial_send_recv sharding_configs.segment_broadcast_MB "
    "sharding_configs.use_calc_stream sharding_configs.pp_allreduce_in_optimize "
    "sharding_configs.optimize_cast sharding_configs.sharding_segment_strategy "
    "sharding_configs.segment_anchors *_configs.enable_tuning recompute_configs.checkpoint_shape "
    "hybrid_configs.enable_optimizer_timer hybrid_configs.*nccl_config.* hybrid_configs.*overlap* "
    "hybrid_configs.*.release_gradients hybrid_configs.pp_configs.use_batch_p2p_comm "
    "hybrid_configs.pp_configs.delay_scale_loss hybrid_configs.pp_configs.enable_dynamic_shape "
    "hybrid_configs.pp_configs.clear_every_step_cache hybrid_configs.pp_configs.enable_timer "
    "tensor_parallel tensor_parallel_configs.tensor_init_seed hybrid_configs.mp_configs.* "
    "gradient_scale_configs.scale_gradient build_strategy.fuse* build_strategy.enable_* "
    "build_strategy.cache_runtime_context build_strategy.allow_cuda_graph_capture"
).split()
_SERVERS = "mode a_sync* *_ps_* with_coordinator downpour_table_param.* fs_client_param.*"
_INSTEAD = {
    _SERVERS: "There is no parameter-server mode. Leave it at its default.",
    "lamb": "Wrap paddle.optimizer.Lamb instead.",
    "auto semi_auto auto_search": "To cut a model automatically, give pipeline_degree instead.",
    "adaptive_localsgd": "Use strategy.localsgd, with a fixed k_steps.",
    "sync_batch_norm": "transpiler.sync_buffers(main, reduce=True) averages the statistics.",
    "elastic": "Restart the job and call transpiler.load_checkpoint, which takes any layout.",
    "gradient_scale_configs.scale_strategy": (
        "The gradient is that of the loss on all rows of all replicas. Scale the loss instead."
    ),
    "build_strategy.reduce_strategy": "To split the optimizer's state, set strategy.sharding.",
    "build_strategy.debug_graphviz_path": "Use `transpiler dump --format dot`.",
    "hybrid_configs.order": 'Ranks go by "dp", then "pp", then "mp". Give them in that order.',
    "*": "Leave it at its default.",
}
# By the strategy's field, the option that it sets.
_OPTIONS = {
    field: name
    for name, option in options_in(Settings).items()
    for field in option.metadata["strategy"] or [name]
}


def options_of(strategy: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Merges the strategy into `options`. A field left at Paddle's default counts as unset."""
    changed = changed_fields(strategy)
    merged = {name: value for name, value in options.items() if value is not None}
    merged.setdefault("pipeline", bool(changed.pop("pipeline", False)))
    if not changed.pop("fuse_all_reduce_ops", True):
        changed["fuse_grad_size_in_MB"] = 0
    if changed.get("a_sync") is False:
        del changed["a_sync"]
    for field, value in changed.items():
        if _OPTIONS.get(field) == "tensor_degree" and not _is_switched_on(field, strategy):
            continue
        if field in _OPTIONS:
            name = _OPTIONS[field]
            if name in merged and (name == "checkpoints" or merged[name] != value):
                raise TranspileError(
                    f"strategy.{field} is {value!r}, but {name} is also set, to another value. "
                    "Set it in one place."
                )
            merged[name] = [*map(value_of, value)] if name == "checkpoints" else value
        elif _is_feature_config(field):
            if _is_switched_on(field, strategy) or merged.get(field.partition("_configs.")[0]):
                _merge_config(merged, field, value)
        elif not _matches(field, _HARMLESS) and _is_switched_on(field, strategy):
            advice = next(text for key, text in _INSTEAD.items() if _matches(field, key.split()))
            shown = "" if field.endswith("passwd") else f" = {value!r}"
            raise TranspileError(f"strategy.{field}{shown} is not supported. {advice}")
    return merged


def changed_fields(strategy: Any) -> dict[str, Any]:
    """The fields that differ from Paddle's defaults, by their dotted names."""
    changed = dict(_changed_fields(strategy.strategy))
    # A few fields have no setter, so what a script assigns stays outside the message.
    for name, field in strategy.strategy.DESCRIPTOR.fields_by_name.items():
        if vars(strategy).get(name, field.default_value) != field.default_value:
            changed[name] = vars(strategy)[name]
    order = list(strategy.hybrid_parallel_order)
    axes = ["dp", "pp", "mp"] if "hybrid_configs.mp_degree" in changed else ["dp", "pp"]
    if [axis for axis in order if axis in axes] != [axis for axis in axes if axis in order]:
        changed["hybrid_configs.order"] = order
    return changed


def _matches(field: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(field, pattern) for pattern in patterns)


def _is_feature_config(field: str) -> bool:
    group, _, name = field.partition(".")
    schema = getattr(Settings, group, None) if name else None
    return schema is not None and name in (*options_in(schema), *getattr(schema, "REFUSED", ()))


def _merge_config(merged: dict[str, Any], field: str, value: Any) -> None:
    group, _, name = field.partition(".")
    given = merged.get(group, {})
    if not isinstance(given, dict) or given.get(name, value) != value:
        raise TranspileError(
            f"strategy.{field} is {value!r}, but {group} is also set, to another value. "
            "Set it in one place."
        )
    merged[group] = {**given, name: value}


def _changed_fields(message: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for field, value in message.ListFields():
        if not isinstance(value, bool | int | float | str) and not hasattr(value, "ListFields"):
            yield prefix + field.name, list(value)
        elif field.message_type is not None:
            yield from _changed_fields(value, f"{prefix}{field.name}.")
        elif value != field.default_value:
            yield prefix + field.name, value


def _is_switched_on(field: str, strategy: Any) -> bool:
    """As in Paddle, `dgc_configs` and its kin do nothing while their switch is off."""
    switch, is_config, _ = field.partition("_configs.")
    return not is_config or switch == "pipeline" or bool(getattr(strategy.strategy, switch, True))

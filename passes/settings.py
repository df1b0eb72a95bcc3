"""What the user can ask for, in Paddle's names. docs/settings.md explains each option."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

from passes.errors import TranspileError, TranspileWarning
from passes.hardware import Hardware, nearest, read_hardware
from passes.ir import Pass
from passes.schedules.modes import canonical_mode, check_size
from passes.schema import Check, between, configs, list_of, option, read, whole

_FLOAT32_MAX = 3.4028234663852886e38
_USABLE = 0.9  # of the device's memory. Paddle, its allocator and messages need the rest.
COUNT, _INT32 = whole(1), whole(1, 2**31 - 1)
_ANY = Check("anything", lambda _: True)
_FLAG = Check("True or False", lambda x: x in (True, False), bool)
_AMOUNT = between(0, math.inf, "a finite number above 0")
_NAMES = list_of("names", lambda x: isinstance(x, str), list | tuple | set)
_SIZE = Check(_AMOUNT.wanted, lambda x: x == 0 or _AMOUNT.accepts(x))
_REDUCTION = Check('"mean" or "sum", or be left out', lambda x: x in ("mean", "sum"))
_RECOMPUTE = Check(
    'True, False or "auto"',
    lambda x: x in (True, False, "auto"),
    lambda x: x if x == "auto" else bool(x),
)
_EAGER = Check(
    "a list of sublayers' paths, or False",
    lambda x: isinstance(x, bool) or _NAMES.accepts(x),
    lambda x: x if isinstance(x, bool) else tuple(sorted(x)),
)
_PLAN = Check(
    "the path of a file from `transpiler plan --save`",
    lambda x: isinstance(x, str | os.PathLike) and x,
    os.fspath,
)
_AXES = Check(
    "a dict from the names of inputs to an axis, or to None",
    lambda x: (
        isinstance(x, Mapping)
        and all(
            isinstance(n, str) and (a is None or whole(-64, 64).accepts(a)) for n, a in x.items()
        )
    ),
    dict,
)


@dataclass(frozen=True)
class AmpConfigs:
    init_loss_scaling: float = option(
        32768.0, between(0, _FLOAT32_MAX, "above 0 and finite in float32")
    )
    use_dynamic_loss_scaling: bool = option(True, _FLAG)
    incr_every_n_steps: int = option(1000, _INT32)
    decr_every_n_nan_or_inf: int = option(2, _INT32)
    incr_ratio: float = option(2.0, between(1, _FLOAT32_MAX, "above 1 and finite in float32"))
    decr_ratio: float = option(0.8, between(0, 1, "above 0 and below 1"))
    custom_white_list: tuple[str, ...] = option((), _NAMES)
    custom_black_list: tuple[str, ...] = option((), _NAMES)
    custom_black_varnames: tuple[str, ...] = option((), _NAMES)
    use_pure_bf16: bool = option(False, _FLAG)
    use_pure_fp16: bool = option(False, _FLAG)
    # PIR keeps no trace of the guard, so either value casts the whole program.
    use_fp16_guard: bool = option(True, _FLAG)
    REFUSED: ClassVar = {"use_optimizer_fp16": "Master weights and optimizer state stay float32."}

    @property
    def dtype(self) -> str:
        return "bfloat16" if self.use_pure_bf16 else "float16"

    @property
    def update_rules(self) -> dict[str, float]:
        """The attributes of `update_loss_scaling`."""
        names = "incr_every_n_steps", "decr_every_n_nan_or_inf", "incr_ratio", "decr_ratio"
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True)
class GradientMergeConfigs:
    k_steps: int = option(1, _INT32)
    avg: bool = option(True, _FLAG)


@dataclass(frozen=True)
class LocalSgdConfigs:
    k_steps: int = option(1, _INT32)
    begin_step: int = option(1, whole(0, 2**31 - 1))


@dataclass(frozen=True)
class HybridConfigs:
    """As the user stated them, to check against the mesh."""

    dp_degree: int | None = option(None, _INT32)
    sharding_degree: int | None = option(None, _INT32)


@dataclass(frozen=True)
class ShardingConfigs(HybridConfigs):
    stage: int = option(1, whole(1, 3))
    offload: bool = option(False, _FLAG)
    optimize_offload: bool = option(False, _FLAG)  # Paddle's other name for it
    _dp_as_optimizer_sharding: bool = option(False, _FLAG)
    hybrid_dp: bool = option(False, _FLAG)
    gradient_merge_acc_step: int = option(1, _INT32)

    def as_degrees(self) -> ShardingConfigs:
        """Paddle has a switch by which `dp_degree` stands for the degree of sharding."""
        if self.sharding_degree == 1 and self._dp_as_optimizer_sharding:
            return replace(self, dp_degree=None, sharding_degree=self.dp_degree)
        return self


@dataclass(frozen=True)
class Settings:
    """The importer puts the IR's names in the place of graph values."""

    accumulate_steps: int = option(1, COUNT, "pipeline_configs.accumulate_steps")
    micro_batch_size: int | None = option(None, COUNT, "pipeline_configs.micro_batch_size")
    schedule_mode: str = option(
        "1F1B", lambda _, name: canonical_mode(name), "pipeline_configs.schedule_mode"
    )
    pipeline: bool = option(True, _ANY)  # whether stage marks count
    pipeline_degree: int | None = option(
        None, COUNT, "hybrid_configs.pp_degree", "sharding_configs.pp_degree"
    )
    tensor_degree: int = option(
        1,
        COUNT,
        "tensor_parallel_configs.tensor_parallel_degree",
        "hybrid_configs.mp_degree",
        "sharding_configs.mp_degree",
    )
    context_degree: int = option(1, COUNT, "hybrid_configs.sep_degree")
    expert_degree: int = option(1, COUNT)
    chunks: int | None = option(None, COUNT)
    loss_reduction: str | None = option(None, _REDUCTION)
    loss_weight: str | None = option(None, _ANY)
    # Unset, it is on, but leaves the loss itself to `loss_reduction` and `loss_weight`.
    whole_batch: bool | None = option(None, _FLAG)
    batch_axes: Mapping[str, int | None] | None = option(None, _AXES)
    # Sublayers to run as eager regions, beside those that need it. False allows none.
    eager: tuple[str, ...] | bool = option(True, _EAGER)
    recompute: bool | str = option(False, _RECOMPUTE)
    checkpoints: tuple[str, ...] = option(
        (), list_of("values of the program", _ANY.accepts), "recompute_configs.checkpoints"
    )
    enable_offload: bool = option(False, _FLAG, "recompute_configs.enable_offload")
    memory_limit: float | None = option(None, _AMOUNT)
    plan: str | None = option(None, _PLAN)
    hardware: Hardware | None = option(None, read_hardware)
    fuse_grad_size_in_MB: float = option(32, _SIZE)
    passes: tuple[Pass, ...] = option(
        (), list_of("functions from a Program to a Program", callable)
    )
    timeout: float | None = option(None, _AMOUNT)
    amp: bool = option(False, _FLAG)
    amp_configs: AmpConfigs = configs(AmpConfigs)
    gradient_merge: bool = option(False, _FLAG)
    gradient_merge_configs: GradientMergeConfigs = configs(GradientMergeConfigs)
    sharding: bool = option(False, _FLAG)
    sharding_configs: ShardingConfigs = configs(ShardingConfigs)
    localsgd: bool = option(False, _FLAG)
    localsgd_configs: LocalSgdConfigs = configs(LocalSgdConfigs)
    fp16_allreduce: bool = option(False, _FLAG)
    hybrid_configs: HybridConfigs = configs(HybridConfigs)
    # The device decides these.
    blocking_transfers: bool = False  # as BKCL's do, on the compute stream
    on_accelerator: bool = False
    cpu_speedups: bool = False  # swap Paddle's slow CPU kernels for faster ones
    # The model does. Its 16-bit weights have turned `amp` on, so its float32 parts stay so.
    amp_is_implied: bool = False
    # The way in does. A trainer's metrics are of all replicas' rows, and a fetch is one replica's.
    fetches_all_rows: bool = False
    example_rows: int | None = None  # of a replica's batch

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Settings:
        """Checks them. `hybrid_configs` and `sharding` then hold what either configs said."""
        given = dict(keywords)
        if "num_microbatches" in given and "accumulate_steps" not in given:
            given["accumulate_steps"] = given.pop("num_microbatches")  # Paddle's name for it
        settings = read(cls, {name: value for name, value in given.items() if value is not None})
        for name, value in given.items():
            switch = name.removesuffix("_configs")
            if switch != name and value and not getattr(settings, switch, True):
                raise TranspileError(f"{name} need {switch}. Set {switch}=True.")
        return settings._with_degrees()._with_merged_steps()._checked()

    @property
    def rows(self) -> int:
        """Those of the micro-batch that is planned for."""
        return self.micro_batch_size or math.ceil((self.example_rows or 1) / self.accumulate_steps)

    @property
    def bucket_bytes(self) -> int:
        return int(self.fuse_grad_size_in_MB * 2**20)

    @property
    def sharding_stage(self) -> int:
        return self.sharding_configs.stage if self.sharding else 0

    @property
    def can_offload(self) -> bool:
        """Whether the device has memory of its own, or is planned as one that has."""
        return self.on_accelerator or self.rates.is_accelerator

    @property
    def offloads_optimizer(self) -> bool:
        configs = self.sharding_configs
        return self.can_offload and (configs.offload or configs.optimize_offload)

    @property
    def usable_bytes(self) -> float | None:
        """The limit, or else the device's share for tensors. A CPU has no known one."""
        usable = _USABLE * self.rates.memory_bytes
        return self.memory_limit or (int(usable) if usable < math.inf else None)

    @property
    def budget(self) -> float | None:
        """The bytes within which a rank is planned."""
        return self.usable_bytes if self.recompute == "auto" else self.memory_limit

    @property
    def overlaps(self) -> bool:
        """Whether a transfer can go on while the device computes."""
        return self.rates.is_accelerator and not self.blocking_transfers

    @property
    def rates(self) -> Hardware:
        """What the planner prices."""
        return self.hardware or nearest(self.on_accelerator)

    @property
    def scales_loss(self) -> bool:
        """bfloat16 has float32's range, so a model that is built in it trains without."""
        return self.amp and not (self.amp_is_implied and self.amp_configs.use_pure_bf16)

    def for_weights_in(self, dtype: str) -> Settings:
        """A model with 16-bit weights trains at level O2, in their type."""
        if self.amp_configs.use_pure_bf16 and dtype != "bfloat16":
            raise TranspileError(
                f"amp is set to bfloat16, but the model has weights in {dtype}. Build it in "
                "bfloat16 or in float32, or leave use_pure_bf16 out."
            )
        configs = replace(self.amp_configs, use_pure_fp16=True, use_pure_bf16=dtype == "bfloat16")
        is_implied = self.amp_is_implied or not self.amp
        return replace(self, amp=True, amp_configs=configs, amp_is_implied=is_implied)

    def on_device(self, is_cpu: bool, transfers_block: bool) -> Settings:
        return replace(
            self, cpu_speedups=is_cpu, on_accelerator=not is_cpu, blocking_transfers=transfers_block
        )

    def without_sharding(self) -> Settings:
        """On the same replicas, each with all the state."""
        degrees = self.hybrid_configs
        data = degrees.dp_degree and degrees.dp_degree * (degrees.sharding_degree or 1)
        return replace(
            self, sharding=False, expert_degree=1, hybrid_configs=HybridConfigs(dp_degree=data)
        )

    def _with_degrees(self) -> Settings:
        degrees, configs = asdict(self.hybrid_configs), self.sharding_configs.as_degrees()
        for name, hybrid in degrees.items():
            degrees[name] = getattr(configs, name) or hybrid
            if hybrid not in (None, degrees[name]):
                raise TranspileError(
                    f"sharding_configs and hybrid_configs give different values for {name}. "
                    "Set it in one place."
                )
        shards = degrees["sharding_degree"] > 1 if degrees["sharding_degree"] else self.sharding
        return replace(self, hybrid_configs=HybridConfigs(**degrees), sharding=shards)

    def _with_merged_steps(self) -> Settings:
        steps, merge = self.sharding_configs.gradient_merge_acc_step, self.gradient_merge_configs
        if steps > 1 and (self.pipeline_degree or 1) > 1:
            if steps != self.accumulate_steps:
                warnings.warn(
                    f"As in Paddle, gradient_merge_acc_step={steps} has no effect with a pipeline "
                    "degree. Set accumulate_steps, or strategy.gradient_merge.",
                    TranspileWarning,
                    stacklevel=4,
                )
        elif steps > 1:
            if self.gradient_merge and merge != GradientMergeConfigs(steps):
                raise TranspileError(
                    "sharding_configs.gradient_merge_acc_step and strategy.gradient_merge ask for "
                    "different things. Set it in one place."
                )
            merge = GradientMergeConfigs(steps)
            return replace(self, gradient_merge=True, gradient_merge_configs=merge)
        return self

    def _checked(self) -> Settings:
        check_size(self.pipeline_degree or 1, self.chunks or 1, self.accumulate_steps)
        if self.localsgd and (self.sharding or self.fp16_allreduce):
            other = "fp16_allreduce" if self.fp16_allreduce else "sharding"
            raise TranspileError(
                f"localsgd cannot be combined with {other}, which needs replicas that share their "
                "gradients. Turn one of them off."
            )
        if self.localsgd and self.expert_degree > 1:
            raise TranspileError(
                "localsgd cannot be combined with expert_degree, under which replicas share their "
                "experts. Turn one of them off."
            )
        if self.checkpoints and not self.recompute:
            raise TranspileError("checkpoints need recompute. Set strategy.recompute = True.")
        if not self.pipeline and max(self.pipeline_degree or 1, self.chunks or 1) > 1:
            raise TranspileError(
                "A pipeline degree or chunks are set, but the pipeline is off. "
                "Set strategy.pipeline = True."
            )
        return self

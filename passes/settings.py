"""What the user asked for, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, replace

from passes.ir import Pass


@dataclass(frozen=True)
class LossScaling:
    """Paddle's `amp_configs`, as far as they concern the loss scale."""

    initial: float = 32768.0
    dynamic: bool = True
    grow_after: int = 1000
    shrink_after: int = 2
    grow_by: float = 2.0
    shrink_by: float = 0.8


@dataclass(frozen=True)
class Settings:
    """Graph values are given by their names in the IR."""

    world_size: int = 1
    pipeline: bool = True  # whether stage marks count
    pipeline_degree: int | None = None
    chunks: int | None = None
    micro_batches: int = 1
    micro_batch_size: int | None = None
    schedule: str = "1F1B"
    memory_limit: float | None = None
    plan: str | None = None  # the path of a saved plan
    blocking_transfers: bool = False  # as on accelerators; Gloo's overlap with compute
    cpu_speedups: bool = False  # swap Paddle's slow CPU kernels for faster ones
    loss_reduction: str | None = None
    loss_weight: str | None = None
    loss_scaling: LossScaling | None = None
    recompute: bool = False
    checkpoints: tuple[str, ...] = ()
    sharding: bool = False
    sharding_degree: int | None = None  # as the user stated them, to check against the layout
    data_degree: int | None = None
    merge_steps: int = 1
    merge_average: bool = True
    local_steps: int | None = None  # local SGD: steps between averages of the parameters
    local_begin: int = 1
    bucket_bytes: int = 32 * 2**20
    wire_dtype: str | None = None
    passes: tuple[Pass, ...] = ()

    def on_device(self, is_cpu: bool, transfers_block: bool) -> Settings:
        return replace(self, cpu_speedups=is_cpu, blocking_transfers=transfers_block)

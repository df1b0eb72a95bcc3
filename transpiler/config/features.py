"""Checks the configs of AMP, gradient merge, sharding and local SGD, which keep Paddle's names."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from passes.errors import TranspileError
from passes.settings import LossScaling, Settings
from transpiler.frontend.amp import Casting

_SCALING = {
    "init_loss_scaling": "initial",
    "use_dynamic_loss_scaling": "dynamic",
    "incr_every_n_steps": "grow_after",
    "decr_every_n_nan_or_inf": "shrink_after",
    "incr_ratio": "grow_by",
    "decr_ratio": "shrink_by",
}
_LISTS = ("custom_white_list", "custom_black_list", "custom_black_varnames")
_DEGREES = ("dp_degree", "sharding_degree")
# The fields that each switch's configs may set.
FIELDS = {
    # The guard restricts pure fp16, so with that refused, either value casts the whole program.
    "amp": (*_SCALING, *_LISTS, "use_pure_bf16", "use_fp16_guard"),
    "gradient_merge": ("k_steps", "avg"),
    "localsgd": ("k_steps", "begin_step"),
    "sharding": ("stage", *_DEGREES),
    "hybrid": _DEGREES,
}
ADVICE = {
    "use_pure_fp16": "Parameters stay float32: name more ops in custom_white_list instead.",
    "use_optimizer_fp16": "Parameters and optimizer state stay float32.",
    "gradient_merge_acc_step": "Use strategy.gradient_merge instead.",
}
_FLAGS = ("use_dynamic_loss_scaling", "use_pure_bf16", "use_fp16_guard", "avg")
_LARGEST = float(np.finfo(np.float32).max)
_RANGES = {"init_loss_scaling": (0, _LARGEST), "incr_ratio": (1, _LARGEST), "decr_ratio": (0, 1)}

Configs = Mapping[str, Any] | None


@dataclass(frozen=True)
class Features:
    """docs/strategies.md explains each."""

    amp: bool = False
    amp_configs: Configs = None
    gradient_merge: bool = False
    gradient_merge_configs: Configs = None
    sharding: bool = False
    sharding_configs: Configs = None
    localsgd: bool = False
    localsgd_configs: Configs = None
    fp16_allreduce: bool = False
    hybrid_configs: Configs = None

    def check_features(self) -> None:
        for name in ("amp", "gradient_merge", "sharding", "localsgd", "fp16_allreduce"):
            _check_flag(name, getattr(self, name))
        for switch in FIELDS:
            given = getattr(self, f"{switch}_configs")
            if given is not None and not isinstance(given, Mapping):
                raise TranspileError(f"{switch}_configs is {given!r}, but must be a dict.")
            if given and not getattr(self, switch, True):
                raise TranspileError(f"{switch}_configs need {switch}. Set {switch}=True.")
            for field, value in (given or {}).items():
                _check_field(switch, field, value)
        for name in _DEGREES:
            self._degree(name)
        if self.localsgd and (self._shards() or self.fp16_allreduce):
            other = "fp16_allreduce" if self.fp16_allreduce else "sharding"
            raise TranspileError(
                f"localsgd cannot be combined with {other}, which needs replicas that share their "
                "gradients. Turn one of them off."
            )

    def casting(self) -> Casting | None:
        """How AMP rewrites the forward program."""
        if not self.amp:
            return None
        configs = self.amp_configs or {}
        dtype = "bfloat16" if configs.get("use_pure_bf16") else "float16"
        return Casting(dtype, *(frozenset(configs.get(name, ())) for name in _LISTS))

    def with_features(self, settings: Settings) -> Settings:
        merge, local = self.gradient_merge_configs or {}, self.localsgd_configs or {}
        scaling = {_SCALING[k]: v for k, v in (self.amp_configs or {}).items() if k in _SCALING}
        return replace(
            settings,
            loss_scaling=LossScaling(**scaling) if self.amp else None,
            sharding=self._shards(),
            sharding_degree=self._degree("sharding_degree"),
            data_degree=self._degree("dp_degree"),
            merge_steps=int(merge.get("k_steps", 1)),
            merge_average=bool(merge.get("avg", True)),
            local_steps=int(local.get("k_steps", 1)) if self.localsgd else None,
            local_begin=int(local.get("begin_step", 1)),
            wire_dtype="float16" if self.fp16_allreduce else None,
        )

    def _shards(self) -> bool:
        degree = self._degree("sharding_degree")
        return self.sharding if degree is None else degree > 1

    def _degree(self, name: str) -> int | None:
        found = {c[name] for c in (self.sharding_configs, self.hybrid_configs) if c and name in c}
        if len(found) > 1:
            raise TranspileError(
                f"sharding_configs and hybrid_configs give different values for {name}. "
                "Set it in one place."
            )
        return int(found.pop()) if found else None


def _check_field(switch: str, field: str, value: Any) -> None:
    name = f"{switch}_configs.{field}"
    if field not in FIELDS[switch]:
        advice = ADVICE.get(field, f"These can be set: {', '.join(FIELDS[switch])}.")
        raise TranspileError(f"{name} = {value!r} is not supported. {advice}")
    if field in _FLAGS:
        _check_flag(name, value)
    elif field in _LISTS:
        if not isinstance(value, list | tuple | set) or not all(isinstance(x, str) for x in value):
            raise TranspileError(f"{name} is {value!r}, but must be a list of names.")
    elif field in _RANGES:
        low, high = _RANGES[field]
        if not (isinstance(value, numbers.Real) and low < float(value) < high):
            limit = f"below {high}" if high < _LARGEST else "finite in float32"
            raise TranspileError(f"{name} is {value!r}, but must be above {low} and {limit}.")
    else:
        least = 0 if field == "begin_step" else 1
        whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        if not (whole and least <= value < 2**31):
            raise TranspileError(
                f"{name} is {value!r}, but must be a whole number from {least} to {2**31 - 1}."
            )
        if field == "stage" and value != 1:
            raise TranspileError(
                f"{name} is {value}, but only stage 1, which splits the optimizer's state, is "
                "supported. Set it to 1; a longer pipeline splits parameters and gradients."
            )


def _check_flag(name: str, value: Any) -> None:
    if value not in (True, False):
        raise TranspileError(f"{name} is {value!r}, but must be True or False.")

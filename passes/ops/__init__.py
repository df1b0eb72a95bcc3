"""What the compiler knows of ops: one rule for each. docs/rules.md says how to add one."""

from passes.ops import (  # noqa: F401
    attention,
    costs,
    eager,
    elementwise,
    experts,
    graphs,
    indexing,
    linalg,
    nn,
    optimizers,
    precision,
    random,
    reductions,
    shape,
    traits,
    vision,
)
from passes.ops.dims import Dims
from passes.ops.registry import rule

__all__ = ["Dims", "rule"]

"""What the compiler knows of ops: one rule for each. docs/rules.md says how to add one."""

from passes.ops import elementwise, indexing, linalg, nn, reductions, shape  # noqa: F401
from passes.ops.dims import Dims
from passes.ops.registry import rule

__all__ = ["Dims", "rule"]

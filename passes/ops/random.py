"""Ops that draw numbers."""

from dataclasses import replace

from passes.ir import Op
from passes.ops.dims import Dims, Types
from passes.ops.registry import fixed, note, rule
from passes.ops.structures import Sized

rule("bernoulli binomial poisson rrelu standard_gamma", random=True)(Dims.elementwise)
fixed("dirichlet", "... k! -> ... k", random=True)
fixed("multinomial", "... _ -> ... _", random=True)
fixed(
    "top_p_sampling", "b _, b * -> b _, b _", {"threshold": "b *", "topp_seed": "b *"}, random=True
)
fixed("randperm shuffle_batch class_center_sample", "-> *", random=True)
note("gumbel_softmax", random=True)


@rule("uniform gaussian randint truncated_gaussian_random", random=True)
def _drawn(op: Op, types: Types) -> Dims:
    return replace(Dims.parse("-> ..."), structure=Sized())


@rule("uniform_inplace gaussian_inplace exponential_ random", random=True)
def _drawn_like(op: Op, types: Types) -> Dims:
    return replace(Dims.elementwise(op, types), unread=(0,))

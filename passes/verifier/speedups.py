"""What the ops of `passes.rewrites.cpu` compute, and the ops that they stand in for."""

from passes.verifier.equivalences import Site, rule
from passes.verifier.terms import Term


def _second_is_bias(site: Site) -> bool:
    x, bias = site.input(0).shape, site.input(1).shape
    return len(x) > 1 and bias == x[-1:] != (-1,) and site.op.attrs.get("axis", -1) == -1


@rule("matmul")
def _matmul(site: Site, x: Term, y: Term) -> list[Term] | None:
    transposed = site.op.attrs.get("transpose_x") or site.op.attrs.get("transpose_y")
    return None if transposed else [site.value("matmul", x, y)]


@rule("add")
def _add(site: Site, x: Term, bias: Term) -> list[Term] | None:
    return [site.value("add_bias", x, bias)] if _second_is_bias(site) else None


@rule("linear")
def _linear(site: Site, x: Term, weight: Term, bias: Term) -> list[Term]:
    return [site.value("add_bias", site.value("matmul", x, weight), bias)]


@rule("add_grad")
def _add_grad(site: Site, x: Term, bias: Term, gradient: Term) -> list[Term] | None:
    if not _second_is_bias(site):
        return None
    shapes = [site.output(n).shape for n in range(len(site.op.outputs))]
    return [gradient if len(each) > 1 else _bias_gradient(site, gradient)[0] for each in shapes]


@rule("bias_gradient")
def _bias_gradient(site: Site, gradient: Term) -> list[Term]:
    return [site.value("bias_gradient", gradient)]


@rule("layer_norm_grad", "fast_layer_norm_grad")
def _layer_norm_grad(site: Site, *operands: Term) -> list[Term] | None:
    if len(operands) != 6 or len(site.op.outputs) != 3:
        return None
    axis = site.op.attrs.get("begin_norm_axis", len(site.input(0).shape) - 1)
    settings = axis, site.op.attrs["epsilon"]
    return [site.value(("layer_norm_grad", n, settings), *operands) for n in range(3)]


@rule("multiply_grad", "fast_gain_grad")
def _gain_grad(site: Site, *operands: Term) -> list[Term] | None:
    if len(operands) != 3 or len(site.op.outputs) != 2 or not _second_is_bias(site):
        return None
    return [site.value(("gain_grad", n), *operands) for n in range(2)]


@rule("adam_", "adamw_", "fast_adam")
def _adam(site: Site, *operands: Term) -> list[Term] | None:
    attrs = site.op.attrs
    if len(operands) != 7 or attrs.get("use_global_beta_pow") or attrs.get("lr_ratio", 1) != 1:
        return None
    decay = attrs.get("decay", attrs["coeff"] if attrs.get("with_decay") else 0.0)
    settings = (*(attrs[name] for name in ("beta1", "beta2", "epsilon")), decay)
    return [site.value(("adam", n, settings), *operands) for n in range(len(site.op.outputs))]

"""What Paddle's static-graph calls save."""

from paddle.static import pir_io

from passes.ir import Type
from transpiler.bindings import pir


def persistent_types(program: pir.Program) -> dict[str, Type]:
    if not pir.is_program(program):
        return {}
    parameters, others = pir_io.get_pir_parameters(program)
    return {v.name: pir.type_of(v) for v in (*parameters, *others) if v.persistable}

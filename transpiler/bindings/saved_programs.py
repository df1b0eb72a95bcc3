"""Loads a program file, of Paddle 3 or 2.x, as PIR with its stage marks."""

import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import paddle
from paddle.base import core

from passes.errors import TranspileError
from transpiler.bindings import guards, pir

Named = dict[str, pir.Value]

_AFTER_FORWARD = 0x01 | 0x02 | 0x10  # the bits of `op_role` for backward, optimize and scheduler
_DECLARATIONS = ("builtin.parameter", "pd_op.data", "pd_op.feed")
# Saved for inference, these lose outputs that their gradients read, and autodiff crashes.
_PRUNED_FOR_TEST = ("dropout", "batch_norm", "rnn")
_NAMERS = {"pd_op.fetch": "name", "builtin.shadow_output": "output_name"}


def load_json(path: Path) -> tuple[pir.Program, Named]:
    """Intermediate values have no names in the file, so they get those that the dump shows."""
    content = json.loads(path.read_bytes())
    header = content.get("base_code") if isinstance(content, dict) else None
    if not isinstance(header, dict) or header.get("magic") != "pir" or "program" not in content:
        raise ValueError("it has no PIR header")
    program = paddle.static.Program()
    core.deserialize_pir_program(str(path), program)
    named: Named = {}
    counts: Counter[str] = Counter()
    for op in program.global_block().ops:
        stem = op.name().rpartition(".")[2].rstrip("_")
        if stem.endswith("_grad"):
            break
        if op.name() in _NAMERS:
            named[op.str_attr(_NAMERS[op.name()])] = op.operand_source(0)
        elif op.name() not in _DECLARATIONS:
            named.update((f"{stem}_{counts[stem]}.tmp_{i}", v) for i, v in enumerate(op.results()))
            counts[stem] += 1
    return program, named


def load_pdmodel(path: Path) -> tuple[pir.Program, Named]:
    """Only the forward ops. Paddle's translation drops `op_device`, which is put back as marks."""
    description = core.ProgramDesc(path.read_bytes())
    if description.num_blocks() == 0:
        raise ValueError("it has no blocks")
    block = description.block(0)
    devices: dict[str, set[str]] = defaultdict(set)
    for index in reversed(range(block.op_size())):
        op = block.op(index)
        if op.has_attr("op_role") and op.attr("op_role") & _AFTER_FORWARD:
            block._remove_op(index, index + 1)
        elif op.type() in _PRUNED_FOR_TEST and op.has_attr("is_test") and op.attr("is_test"):
            raise TranspileError(
                f"{path} was saved for inference: its `{op.type()}` is in test mode. "
                "Save the training program, with paddle.static.save."
            )
        elif op.type() not in ("feed", "fetch"):
            for name in op.output_arg_names():
                devices[name].add(op.attr("op_device") if op.has_attr("op_device") else "")
    program, values = paddle.pir.translate_to_pir_with_param_map(description)
    marks = {
        value.get_defining_op().id(): guards.chunk_id_of(min(own) if len(own) == 1 else None)
        for name, own in devices.items()
        for value in values.get(name, ())
        if value.initialized() and value.get_defining_op() is not None
    }
    _complete(program.global_block().ops, marks)
    return program, {name: values[name][-1] for name in reversed(devices) if name in values}


def _complete(ops: list[pir.Operation], marks: dict[int, int]) -> None:
    """One old op may become several. Only the last has a name, a mark and a true stop_gradient."""
    helpers: list[pir.Operation] = []
    for op in ops:
        if op.name() == "builtin.parameter":
            value = op.result(0)
            value.is_parameter = value.need_clip = True
            value.trainable = not value.stop_gradient
        elif op.name() in _DECLARATIONS:
            op.result(0).stop_gradient = True
        elif op.id() in marks:
            for part in (*helpers, op):
                part.set_int_attr("chunk_id", marks[op.id()])
            helpers.clear()
        else:
            helpers.append(op)
            operands = [value for value in op.operands_source() if value.initialized()]
            for result in op.results():
                if result.initialized():
                    result.stop_gradient = all(value.stop_gradient for value in operands)


def end_at(program: pir.Program, loss: pir.Value) -> None:
    """Erases what follows the loss, such as an optimizer, and the inputs that only it used."""
    block, last, is_after = program.global_block(), loss.get_defining_op().id(), True
    for op in reversed(block.ops):
        is_after = is_after and op.id() != last
        if is_after or (op.name() in _DECLARATIONS and op.result(0).use_empty()):
            block.remove_op(op)


def zero_startup(main: pir.Program) -> Any:
    """A stand-in for the startup program, which is not in the file."""
    startup = paddle.static.Program()
    with guards.unmarked(), paddle.static.program_guard(startup, paddle.static.Program()):
        for op in main.global_block().ops:
            if op.name() == "builtin.parameter":
                zeros = paddle.zeros(op.result(0).shape, op.result(0).dtype)
                paddle.pir.core.set_parameter(zeros, op.str_attr("parameter_name"))
    return startup

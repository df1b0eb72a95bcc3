"""Which device a rank takes. It is needed while Paddle is imported, so it does not import that."""

import os
from collections.abc import Sequence

from passes.errors import TranspileError


def selection_variable(kind: str) -> str:
    return f"FLAGS_selected_{kind}s"


def device_index(kind: str, count: int, local_rank: int, hiding: Sequence[str] = ()) -> int:
    """Among `count` devices. `hiding` names the variables that hide others."""
    variable = selection_variable(kind)
    selected = os.environ.get(variable, "").strip()
    indices = list(range(count))
    if selected and count > 1:
        known = {str(index): index for index in indices}
        try:
            indices = [known[word.strip()] for word in selected.split(",")]
        except KeyError:
            raise TranspileError(
                f"{variable} is {selected!r}, but this process sees {count} {kind} "
                "devices, numbered from 0. List some of them, or unset it."
            ) from None
    if len(indices) == 1:  # A launcher that binds devices shows each rank only its own.
        return indices[0]
    if not 0 <= local_rank < len(indices):
        raise TranspileError(
            f"Local rank {local_rank} has no {kind} device: there are {len(indices)}. Start at "
            f"most that many ranks on this machine, or check {' and '.join([variable, *hiding])}."
        )
    return indices[local_rank]

"""Checks that the arguments of `fleet.init` ask for collective mode, in the job that is running."""

import os
from typing import Any

from passes.errors import TranspileError
from transpiler.bindings import role_makers
from transpiler.cluster import session


def check_collective(role_maker: Any, is_collective: bool | None) -> None:
    """A bare `fleet.init()` is collective, unless a launcher has started parameter servers."""
    if is_collective is not None and not isinstance(is_collective, bool):
        raise TranspileError(f"is_collective is {is_collective!r}. Give True.")
    if os.environ.get("TRAINING_ROLE") in ("PSERVER", "HETER_TRAINER", "COORDINATOR"):
        raise _not_collective(f"TRAINING_ROLE={os.environ['TRAINING_ROLE']}")
    if role_maker is not None:
        _check_role_maker(role_maker)
    elif is_collective is False:
        raise _not_collective("is_collective=False")
    elif is_collective is None and os.environ.get("PADDLE_PSERVERS_IP_PORT_LIST"):
        raise _not_collective("PADDLE_PSERVERS_IP_PORT_LIST")


def _check_role_maker(role_maker: Any) -> None:
    kind = type(role_maker).__name__
    if not role_makers.is_role_maker(role_maker):
        raise TranspileError(
            f"role_maker is a {kind}, not one of Paddle's role makers. "
            "Call fleet.init(is_collective=True, strategy=...)."
        )
    if not role_makers.is_collective(role_maker):
        raise _not_collective(f"A {kind} without is_collective=True")
    job = session.current()
    actual = job.membership.rank, job.membership.size
    stated = role_makers.stated_rank_and_size(role_maker)
    if not job.offline and any(said not in (None, real) for said, real in zip(stated, actual)):
        raise TranspileError(
            f"The {kind} says rank {stated[0]} of {stated[1]}, but this process was started as "
            f"rank {actual[0]} of {actual[1]}. Ranks come from the launcher: use one, or set "
            "PADDLE_TRAINER_ID, PADDLE_TRAINERS_NUM and PADDLE_TRAINER_ENDPOINTS."
        )


def _not_collective(cause: str) -> TranspileError:
    return TranspileError(
        f"{cause} asks for parameter-server mode, which is not supported. Start workers only and "
        "call fleet.init(is_collective=True), or keep paddle.distributed.fleet for this script."
    )

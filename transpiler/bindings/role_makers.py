"""What Paddle's role makers were told."""

from typing import Any

from paddle.distributed.fleet.base.role_maker import RoleMakerBase


def is_role_maker(thing: object) -> bool:
    return isinstance(thing, RoleMakerBase)


def is_collective(role_maker: Any) -> bool:
    return bool(getattr(role_maker, "_is_collective", False))


def stated_rank_and_size(role_maker: Any) -> tuple[int | None, int | None]:
    """The rank and the world size that the script gave it, where it gave them."""
    given = getattr(role_maker, "_kwargs", {})
    return given.get("current_id"), len(given.get("worker_endpoints") or ()) or None

"""Phrases that several messages share."""

from collections.abc import Sequence


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def at_most(limit: int, items: Sequence[str]) -> list[str]:
    """The first items, and then "3 more" if some are left out."""
    if len(items) <= limit:
        return list(items)
    return [*items[:limit], f"{len(items) - limit} more"]

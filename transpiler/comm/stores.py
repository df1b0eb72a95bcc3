"""Gives the members of a new process group a store to find each other in."""

import itertools
from collections.abc import Sequence

from transpiler.bindings import gloo
from transpiler.bindings.store import Store, open_store
from transpiler.comm.exchange import exchange
from transpiler.comm.links import free_port
from transpiler.comm.peers import Peers

_FIRST_ID = 10_000  # clear of the groups that a script makes through paddle.distributed
_hosted = itertools.count()


def share_store(
    peers: Peers, ranks: Sequence[int], task: str | None, topic: str | None = None
) -> tuple[Store, int]:
    """A store on the first of the ranks, and a group id that no other group has.

    Each group has its own, so that none depends on a rank outside it. The store's and Gloo's
    deadlines only start once all members are here.
    """
    tag = f"connect {ranks[0]}"
    exchange(peers, ranks, tag, None, task, topic)
    host, store, own = peers.links.addresses[ranks[0]][0], None, None
    if peers.rank == ranks[0]:
        port = free_port()
        store = open_store(host, port, is_host=True)
        own = [port, _FIRST_ID + next(_hosted) * peers.size + peers.rank]
    port, group_id = exchange(peers, ranks, tag, own, task, topic)[0]
    return store or open_store(host, port, is_host=False), group_id


def connect_gloo(
    end: gloo.Gloo, peers: Peers, ranks: Sequence[int], task: str | None, topic: str | None = None
) -> None:
    try:
        store, group_id = share_store(peers, ranks, task, topic)
        end.connect(store, ranks.index(peers.rank), len(ranks), group_id)
    except gloo.ERRORS as error:
        raise peers.explain(error, ranks, task) from None

"""Lets the members of a new process group find each other."""

import itertools
from collections.abc import Sequence

from transpiler.bindings import gloo
from transpiler.bindings.store import Store, open_store, serve_store
from transpiler.comm.exchange import exchange
from transpiler.comm.links import listener_at
from transpiler.comm.peers import Peers
from transpiler.comm.socket_ring import SocketRing

End = gloo.Gloo | SocketRing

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
    host, own = peers.links.addresses[ranks[0]][0], None
    if peers.rank == ranks[0]:
        listener = listener_at(host)
        own = [listener.getsockname()[1], _FIRST_ID + next(_hosted) * peers.size + peers.rank]
        serve_store(listener)
    port, group_id = exchange(peers, ranks, tag, own, task, topic)[0]
    return open_store(host, port), group_id


def connect_end(
    end: gloo.Gloo, peers: Peers, ranks: Sequence[int], task: str | None, topic: str | None = None
) -> End:
    """This end, connected, or a stand-in if Gloo cannot listen on some member's address."""
    try:
        if peers.beyond_gloo.intersection(ranks):
            return SocketRing(peers, ranks, task, topic)
        store, group_id = share_store(peers, ranks, task, topic)
        end.connect(store, ranks.index(peers.rank), len(ranks), group_id)
        return end
    except gloo.ERRORS as error:
        raise peers.explain(error, ranks, task) from None

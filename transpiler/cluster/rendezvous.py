"""How the ranks of a job find each other, and which network interface they use."""

import contextlib
import fcntl
import resource
import socket
import struct
import time

from passes.errors import PeerError, TranspileError
from transpiler.cluster.environment import Membership, is_loopback
from transpiler.comm.exchange import exchange
from transpiler.comm.peers import Peers

_TASK = "start-up"
_SIOCGIFADDR = 0x8915  # Linux: read an interface's IPv4 address
_PATIENCE_WITH_NAMES = 20.0  # seconds for the master's name to resolve


def join(peers: Peers, membership: Membership) -> None:
    """Links every rank to rank 0, and tells each where all the others listen."""
    _allow_descriptors(peers.size)
    if peers.rank == 0:
        peers.links.listen(_listen_as_master(membership))
        own = [membership.master_address, membership.master_port, None]
    else:
        listener = socket.create_server((_bind_address(membership), 0), backlog=socket.SOMAXCONN)
        peers.links.listen(listener)
        connection = _dial_master(membership, peers.timeout)
        own = [connection.getsockname()[0], listener.getsockname()[1], connection.getpeername()[0]]
        peers.links.adopt(0, connection)
    found = exchange(peers, range(peers.size), "join", own, _TASK)
    if peers.rank == 0:
        peers.links.listen(None)  # frees the port for the next job
    # A host's own name often resolves to loopback, so go by how other hosts see rank 0's.
    seen = [master for _, _, master in found[1:]]
    master = next((address for address in seen if not is_loopback(address)), None)
    master = master or found[1][0]
    peers.links.addresses = [
        (master if rank == 0 or is_loopback(host) else host, port)
        for rank, (host, port, _) in enumerate(found)
    ]


def interface_of(address: str) -> str | None:
    """The name of the interface that has this IPv4 address, if it can be found."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                own = socket.inet_ntoa(reply[20:24])
                if own == address or (is_loopback(own) and is_loopback(address)):
                    return name
    return None


def _bind_address(membership: Membership) -> str:
    """A job on loopback listens nowhere else."""
    return membership.master_address if is_loopback(membership.master_address) else ""


def _listen_as_master(membership: Membership) -> socket.socket:
    address = (_bind_address(membership), membership.master_port)
    try:
        return socket.create_server(address, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise TranspileError(
            f"Rank 0 cannot listen on port {membership.master_port}: {error.strerror}. "
            "Set TRANSPILER_PORT to a free port, on every rank."
        ) from None


def _dial_master(membership: Membership, timeout: float) -> socket.socket:
    host, port = membership.master_address, membership.master_port
    start = time.monotonic()
    while True:
        connection = socket.socket()
        connection.settimeout(min(5.0, timeout))
        try:
            connection.connect((host, port))
            if connection.getsockname() == connection.getpeername():
                raise ConnectionRefusedError("nothing listens there")  # TCP lets it dial itself
            return connection
        except OSError as error:
            connection.close()
            waited = time.monotonic() - start
            limit = _PATIENCE_WITH_NAMES if isinstance(error, socket.gaierror) else timeout
            if waited > min(limit, timeout):
                raise PeerError(
                    f"rank {membership.rank} waited {waited:.0f} s for rank 0 at {_TASK}, on "
                    f"{host}:{port} ({error}). Check that rank 0 runs, and that this is an IPv4 "
                    "address or a name of its host."
                ) from None
            time.sleep(min(1.0, 0.01 + waited / 50))


def _allow_descriptors(size: int) -> None:
    """Rank 0 has a link to every rank, and Gloo two to every member of a ring."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 8 * size + 512
    if soft != resource.RLIM_INFINITY and soft < wanted:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))

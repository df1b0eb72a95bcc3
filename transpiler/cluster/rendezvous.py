"""How the ranks of a job find each other, and which network interface they use."""

import contextlib
import fcntl
import resource
import secrets
import socket
import struct
import time
import warnings

from passes.errors import PeerError, TranspileError, TranspileWarning
from transpiler.cluster.environment import Membership, is_loopback
from transpiler.comm.exchange import exchange
from transpiler.comm.peers import Peers

_TASK = "start-up"
_SIOCGIFADDR = 0x8915  # Linux: read an interface's IPv4 address
_PATIENCE_WITH_NAMES = 20.0  # seconds before a name that does not resolve gets a warning
_PATIENCE_WITH_LOCALHOST = 10.0  # seconds for a rank to come from rank 0's own host
_EVERYWHERE = ""


def join(peers: Peers, membership: Membership) -> None:
    """Links every rank to rank 0, and tells each where all the others listen."""
    _allow_descriptors(peers.size)
    links, everyone = peers.links, range(peers.size)
    links.job = membership.job
    if peers.rank == 0:
        _listen_as_master(peers, membership)
        ends = None
    else:
        connection = _dial_master(membership, peers.timeout)
        ends = [connection.getsockname()[0], connection.getpeername()[0]]
        links.adopt(0, connection)
    _, *found = exchange(peers, everyone, "join", ends, _TASK)
    links.listen(None)  # frees the port for the next job
    # A host's own name often resolves to loopback, so go by how other hosts see rank 0's.
    master = next((seen for _, seen in found if not is_loopback(seen)), found[0][0])
    hosts = [master, *(master if is_loopback(host) else host for host, _ in found)]
    if peers.rank == 0:
        listener, own = None, [membership.master_port, secrets.token_hex(16)]
    else:
        address = (master if is_loopback(master) else _EVERYWHERE, 0)
        listener = socket.create_server(address, backlog=socket.SOMAXCONN)
        own = [listener.getsockname()[1], None]
    ports, tokens = zip(*exchange(peers, everyone, "listen", own, _TASK))
    # Jobs may have equal ids, or none, so from here on a greeting needs a token of this one's.
    links.addresses = list(zip(hosts, ports))
    links.job, links.turned_away = tokens[0], ""
    links.listen(listener)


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


def _listen_as_master(peers: Peers, membership: Membership) -> None:
    """A job on one host listens on loopback alone.

    Some operators give only their first pod "localhost". Unless the launcher says how many ranks
    share the host, that shows in no rank coming from it.
    """
    host, port = membership.master_address, membership.master_port
    is_first_pod = host == "localhost" and membership.local_size < membership.size
    peers.links.listen(
        _server(host if is_loopback(host) and not is_first_pod else _EVERYWHERE, port)
    )
    if host == "localhost" and membership.local_is_guess and not is_first_pod:
        deadline = time.monotonic() + min(_PATIENCE_WITH_LOCALHOST, peers.timeout / 2)
        while not peers.links.sockets():
            if time.monotonic() > deadline:
                peers.links.listen(None)
                peers.links.listen(_server(_EVERYWHERE, port))
                return
            time.sleep(0.01)


def _server(address: str, port: int) -> socket.socket:
    try:
        return socket.create_server((address, port), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise TranspileError(
            f"Rank 0 cannot listen on port {port}: {error.strerror}. "
            "Set TRANSPILER_PORT to a free port, on every rank."
        ) from None


def _dial_master(membership: Membership, timeout: float) -> socket.socket:
    host, port = membership.master_address, membership.master_port
    start, patience = time.monotonic(), _PATIENCE_WITH_NAMES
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
            if isinstance(error, socket.gaierror) and patience < waited <= timeout:
                patience = timeout  # a pod's name resolves only once it runs
                message = (
                    f"Rank 0's host {host!r} does not resolve yet. Waiting up to {timeout:g} s."
                )
                warnings.warn(message, TranspileWarning, stacklevel=2)
            if waited > timeout:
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

"""This process's part in a job: its rank, its device and its connections."""

import atexit
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from passes.errors import TranspileError
from transpiler.bindings import call_stacks, lifetimes
from transpiler.bindings.ranks import reread_rank
from transpiler.cluster import exits
from transpiler.cluster.environment import EXPORTED, LOOPBACK, Membership, detect
from transpiler.cluster.rendezvous import interface_of, join
from transpiler.comm.channels import Channels
from transpiler.comm.peers import DEFAULT_TIMEOUT, Peers
from transpiler.device_numbers import selection_variable
from transpiler.devices import accelerator
from transpiler.devices.builds import check_one_build
from transpiler.devices.sharing import check_not_shared, identity


class Session:
    """Knows its membership at once. It connects at `start`, or when `channels` is first used."""

    def __init__(self, membership: Membership, offline: bool = False) -> None:
        self.membership = membership
        self.offline = offline
        # For the command line.
        self.on_minimize: Callable[[Any], None] = lambda imported: None
        self.on_parallelize: Callable[[Any], None] = lambda arguments: None
        self._channels: Channels | None = None
        self._peers: Peers | None = None
        self._replaced: dict[str, str | None] = {}
        self._pid: int | None = None  # of the process that connected

    @property
    def channels(self) -> Channels:
        return self._channels or self.connect()

    @property
    def live_ranks(self) -> Sequence[int]:
        """Offline, no other rank runs."""
        return [self.membership.rank] if self.offline else range(self.membership.size)

    @property
    def peers(self) -> Peers | None:
        return self._peers

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a child, such as a DataLoader's worker, of one that connected."""
        return self._pid not in (None, os.getpid())

    def connect(self) -> Channels:
        if self._channels is None:
            self._pid = os.getpid()
            call_stacks.share_equal_stacks()
            try:
                self._channels = self._open_channels()
            except BaseException as error:
                self.close(error)
                raise
        return self._channels

    def close(self, error: BaseException | None = None) -> bool:
        """Leaves the job, which `error` ends for all. Returns whether Python can exit safely."""
        is_safe = True
        if self.is_inherited:
            lifetimes.leak(self._channels)
        elif self._peers is not None:
            if error is not None:
                exits.announce(self._peers, error)
            self._peers.fault_was_raised = True  # calls off the countdown to a forced exit
            is_safe = self._channels is None or self._channels.close()
            self._peers.close()
        self._peers = self._channels = None
        for name, value in self._replaced.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self._replaced.clear()
        reread_rank()
        return is_safe

    def _open_channels(self) -> Channels:
        rank, size = self.membership.rank, self.membership.size
        if self.offline:
            self._export_rank()
            return Channels(rank, size)
        if size > 1:
            self._join()
        device = accelerator()
        check_one_build(device.name)
        device.select(self.membership.local_rank)
        if device.name != "cpu":
            self._set(selection_variable(device.name), str(device.index))
        self._export_rank()
        channels = Channels(rank, size, self._peers, device)
        if device.backend != "gloo":
            check_not_shared(
                device, channels.exchange(range(size), "device", identity(device), "start-up")
            )
        return channels

    def _join(self) -> None:
        member, timeout = self.membership, _start_up_timeout()
        self._peers = peers = Peers(member.rank, member.size)
        peers.timeout = timeout
        exits.watch(peers)
        join(peers, member)
        hosts = [host for host, _ in peers.links.addresses]
        own = hosts[member.rank]
        if member.local_is_guess:
            local_rank, local_size = hosts[: member.rank].count(own), hosts.count(own)
            self.membership = dataclasses.replace(
                member, local_rank=local_rank, local_size=local_size, local_is_guess=False
            )
        interface = interface_of(own)
        if interface and own == LOOPBACK:  # a cluster's own settings are for jobs across hosts
            for library in ("GLOO", "NCCL", "BKCL"):
                self._set(f"{library}_SOCKET_IFNAME", interface)
        elif interface:
            self._set_default("GLOO_SOCKET_IFNAME", interface)

    def _export_rank(self) -> None:
        """Sets the variables behind `paddle.distributed.get_rank` and its kin."""
        member = self.membership
        self._set("PADDLE_RANK_IN_NODE", str(member.local_rank))
        self._set_default("FLAGS_selected_gpus", str(member.local_rank))  # fleet scripts read it
        if "PADDLE_TRAINER_ID" not in os.environ or EXPORTED in os.environ or self.offline:
            self._set(EXPORTED, f"{member.rank}/{member.size}")
        self._set("PADDLE_TRAINER_ID", str(member.rank))
        self._set("PADDLE_TRAINERS_NUM", str(member.size))
        if self._peers is not None:
            endpoints = [f"{host}:{port}" for host, port in self._peers.links.addresses]
            self._set_default("PADDLE_TRAINER_ENDPOINTS", ",".join(endpoints))
            self._set_default("PADDLE_CURRENT_ENDPOINT", endpoints[member.rank])
        reread_rank()

    def _set(self, name: str, value: str) -> None:
        self._replaced.setdefault(name, os.environ.get(name))
        os.environ[name] = value

    def _set_default(self, name: str, value: str) -> None:
        if not os.environ.get(name):
            self._set(name, value)


_sessions: list[Session] = []  # the real one if there is one, then any pretended ones


def current() -> Session:
    if not _sessions:
        _sessions.append(Session(detect()))
    return _sessions[-1]


def start() -> Session:
    """Connects to the other ranks, sets Paddle's rank variables and selects the device. Once."""
    session = current()
    session.connect()
    return session


def stop() -> None:
    """Delivers pending sends, leaves the job and restores the environment."""
    if _sessions and not _sessions[-1].offline:
        _sessions.pop().close()


@contextlib.contextmanager
def pretend(rank: int, size: int) -> Iterator[Session]:
    """Stands in for one rank of a job on one host, with no peers and no device."""
    if not 0 <= rank < size:
        raise TranspileError(f"A world of {size} has no rank {rank}.")
    session = Session(Membership(rank, size, rank, size, launcher="pretend"), offline=True)
    _sessions.append(session)
    try:
        yield session
    finally:
        _sessions.remove(session)
        session.close()


def _start_up_timeout() -> float:
    text = os.environ.get("TRANSPILER_TIMEOUT") or str(DEFAULT_TIMEOUT)
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise TranspileError(f"TRANSPILER_TIMEOUT is {text!r}. Give a positive number of seconds.")


def _stop_at_exit() -> None:
    error = exits.uncaught_error()
    while _sessions:
        session = _sessions.pop()
        if session.is_inherited:
            lifetimes.exit_without_destructors()
            return
        if not session.close(error):  # a transfer still waits for a lost peer
            exits.exit_now(failed=True)


def _let_go_in_child() -> None:
    for session in _sessions:
        if session._peers is not None:
            session._peers.abandon()


atexit.register(_stop_at_exit)  # after importing Paddle, so that it runs before Paddle's handlers
os.register_at_fork(after_in_child=_let_go_in_child)

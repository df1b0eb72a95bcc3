"""Reads a process's place in its job from the variables that launchers set."""

import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from passes.errors import TranspileError
from passes.mesh import MOST_RANKS
from transpiler.cluster import slurm

Environment = Mapping[str, str]

LOOPBACK = "127.0.0.1"
# Holds "rank/size" when a session, not a launcher, set Paddle's variables.
EXPORTED = "TRANSPILER_EXPORTED"
NARROWED = "TRANSPILER_NARROWED"  # FLAGS_selected_* names only this rank's device by now
JOB = "TRANSPILER_JOB"


@dataclass(frozen=True)
class Membership:
    """Who this process is, and where rank 0 listens."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    master_address: str = LOOPBACK
    master_port: int = 0
    launcher: str = "none"
    local_is_guess: bool = False  # the launcher did not say; a session finds out on connecting
    job: str = field(default="", compare=False)  # the variables that name it, with their values


@dataclass(frozen=True)
class _Launcher:
    """The names of one launcher's variables."""

    name: str
    rank: str
    size: str
    local_rank: str
    local_size: str  # also shows that the launcher itself ran, rather than a shell's `export`
    job: tuple[str, ...] = ()  # these tell a job from others, and are the same on all its ranks


_ENDPOINTS = "PADDLE_TRAINER_ENDPOINTS"
_PADDLE = _Launcher(
    "paddle",
    *("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_RANK_IN_NODE", "PADDLE_LOCAL_SIZE"),
    job=("PADDLE_JOB_ID",),
)
_TORCHRUN = _Launcher(
    "torchrun",
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    job=("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
)
_OPENMPI = _Launcher(
    "openmpi",
    *("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    *("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    job=("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
)
_PMI = _Launcher("pmi", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
_SLURM = _Launcher(
    "slurm",
    *("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", ""),
    job=("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
)
_INNERMOST_FIRST = (_PADDLE, _TORCHRUN, _OPENMPI, _PMI, _SLURM)

RANK_VARIABLES = frozenset(
    name
    for each in _INNERMOST_FIRST
    for name in (each.rank, each.size, each.local_rank, each.local_size)
    if name
)


def detect(environ: Environment = os.environ) -> Membership:
    """This process's membership. With no launcher's variables, it is a world of one."""
    environ = {name: value for name, value in environ.items() if value.strip()}
    if _PADDLE.rank in environ and _ENDPOINTS in environ and _PADDLE.size not in environ:
        environ[_PADDLE.size] = str(len(_paddle_endpoints(environ)))
    launchers = _launchers_in_charge(environ)
    if not launchers:
        return Membership()
    rank, size = _agreed_rank_and_size(launchers, environ)
    name = environ.get("TRANSPILER_LAUNCHER", "paddle") if _PADDLE in launchers else None
    name = name or launchers[0].name
    if size == 1:
        return Membership(launcher=name)
    local_rank, local_size = _local_rank_and_size(launchers, environ, rank, size)
    address, port = _master(launchers, environ, rank, on_one_host=local_size == size)
    is_guess = local_rank is None or local_size is None
    if local_rank is None:
        local_rank = rank if is_loopback(address) else 0
    if local_size is None:
        local_size = size if is_loopback(address) else local_rank + 1
    job = _job(launchers, environ)
    return Membership(rank, size, local_rank, local_size, address, port, name, is_guess, job)


def is_loopback(address: str) -> bool:
    return address in ("localhost", "::1") or address.startswith("127.")


def _launchers_in_charge(environ: Environment) -> list[_Launcher]:
    """Those whose variables describe this process, not a launcher or shell above it."""
    found = [each for each in _INNERMOST_FIRST if each.rank in environ or each.size in environ]
    if environ.get(EXPORTED) == f"{environ.get(_PADDLE.rank)}/{environ.get(_PADDLE.size)}":
        found.remove(_PADDLE)
    if _SLURM in found and slurm.is_allocation_shell(environ):
        found.remove(_SLURM)
    if not found or found[0].local_size not in environ:
        return found
    # Paddle's launcher and torchrun do not nest, so if both ran they have to agree.
    if _TORCHRUN in found[1:] and _TORCHRUN.local_size in environ:
        return found[:2]
    return found[:1]


def _agreed_rank_and_size(launchers: list[_Launcher], environ: Environment) -> tuple[int, int]:
    claims = {}
    for each in launchers:
        for given, missing in ((each.rank, each.size), (each.size, each.rank)):
            if missing not in environ:
                raise TranspileError(f"{given} is set but {missing} is not. Set both, or neither.")
        size = _integer(environ, each.size, 1, MOST_RANKS)
        rank = _integer(environ, each.rank, 0, size - 1, f", as {each.size} is {size}")
        claims[f"{each.rank}={rank}, {each.size}={size}"] = (rank, size)
    if len(set(claims.values())) > 1:
        raise TranspileError(
            f"The launchers' variables conflict: {' against '.join(claims)}. "
            "Unset those that do not describe this job."
        )
    return rank, size


def _local_rank_and_size(
    launchers: list[_Launcher], environ: Environment, rank: int, size: int
) -> tuple[int | None, int | None]:
    local_rank = local_size = None
    if _PADDLE in launchers and (endpoints := _paddle_endpoints(environ)):
        if len(endpoints) != size:
            raise TranspileError(
                f"{_ENDPOINTS} lists {len(endpoints)} endpoints, but {_PADDLE.size} is {size}. "
                "List one for each rank."
            )
        hosts = [host for host, _ in endpoints]
        local_rank, local_size = hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank])
    elif _SLURM in launchers:
        local_size = slurm.tasks_on_this_node(environ)
    for each in reversed(launchers):
        if each.local_size in environ:
            local_size = _integer(environ, each.local_size, 1, size)
        if each.local_rank in environ:
            local_rank = _integer(environ, each.local_rank, 0, (local_size or size) - 1)
    return local_rank, local_size


def _master(
    launchers: list[_Launcher], environ: Environment, rank: int, on_one_host: bool
) -> tuple[str, int]:
    paddle_master = _paddle_master(environ) if _PADDLE in launchers else None
    paddle_launched = _PADDLE.local_size in environ
    if on_one_host:  # whatever the launcher calls it
        address = LOOPBACK
    elif paddle_master and "MASTER_ADDR" not in environ:
        address = paddle_master[0]
    else:
        address = environ.get("MASTER_ADDR") or _implied_master(launchers, environ, rank)
    if "TRANSPILER_PORT" in environ:
        return address, _integer(environ, "TRANSPILER_PORT", 1, 65535)
    # Paddle's launcher is often told to serve on MASTER_PORT itself.
    if paddle_master and (paddle_launched or not {"MASTER_ADDR", "MASTER_PORT"} <= environ.keys()):
        return address, paddle_master[1]
    if "MASTER_PORT" in environ:
        port = _integer(environ, "MASTER_PORT", 1, 65535)
        if environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            # The agent holds it, and other jobs' agents often hold its neighbours.
            port = port % 10000 + (20000 if port // 10000 == 1 else 10000)
        return address, port
    if launchers[0] in (_PADDLE, _TORCHRUN) and len(launchers) == 1:
        raise TranspileError("MASTER_PORT is not set. Set it to a free port of rank 0's host.")
    # Jobs that share a host get different ports, below those that Linux hands out itself.
    unnamed = {name: value for name, value in environ.items() if name != JOB}
    job = _job(launchers, unnamed) + environ.get(JOB, "")
    return address, 20000 + zlib.crc32(job.encode()) % 10000


def _implied_master(launchers: list[_Launcher], environ: Environment, rank: int) -> str:
    # Under mpirun, SLURM's step is that of MPI's daemons, which lacks mpirun's own node.
    is_mpirun = launchers in ([_OPENMPI], [_PMI])
    node = slurm.first_node(environ, of_step=not is_mpirun)
    if node is None or (is_mpirun and rank == 0 and environ.get("SLURMD_NODENAME", node) != node):
        names = f"{_ENDPOINTS} or MASTER_ADDR" if _PADDLE in launchers else "MASTER_ADDR"
        size = launchers[0].size
        raise TranspileError(
            f"{size} is {environ[size]}, but nothing says where rank 0 is. Set {names} on every "
            "rank, to an address of rank 0's host (and MASTER_PORT to a free port there)."
        )
    return node


def _job(launchers: list[_Launcher], environ: Environment) -> str:
    """The user's name for the job, or its launchers', or else that of SLURM's allocation."""
    if JOB in environ:
        return f"{JOB}={environ[JOB]}"
    names = [name for each in launchers for name in each.job if name in environ]
    is_unnamed = not names or environ[names[0]] == "none"  # torchrun's default
    if is_unnamed and "SLURM_JOB_ID" in environ:
        names.append("SLURM_JOB_ID")
    return " ".join(f"{name}={environ[name]}" for name in dict.fromkeys(names))


def _paddle_master(environ: Environment) -> tuple[str, int] | None:
    """Rank 0's own endpoint if there is one: Paddle keeps PADDLE_MASTER's port for itself."""
    for name in (_ENDPOINTS, "PADDLE_MASTER"):
        if name in environ:
            return _endpoint(name, environ[name].split(",")[0])
    return None


def _paddle_endpoints(environ: Environment) -> list[tuple[str, int]]:
    return [_endpoint(_ENDPOINTS, text) for text in environ.get(_ENDPOINTS, "").split(",") if text]


def _endpoint(name: str, text: str) -> tuple[str, int]:
    host, _, port = text.strip().rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise TranspileError(f"{name} holds {text!r}. Write it as HOST:PORT.")
    return host.strip("[]"), int(port)


def _integer(
    environ: Environment, name: str, low: int, high: int | None = None, why: str = ""
) -> int:
    text = environ[name].strip()
    if text.isdecimal() and low <= int(text) and (high is None or int(text) <= high):
        return int(text)
    wanted = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise TranspileError(f"{name} is {text!r}. It must be a whole number {wanted}{why}.")

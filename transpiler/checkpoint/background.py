"""A save that is written while training goes on. A process has at most one.

Training has the channels between ranks, so each rank leaves a note in the save's subfolder. The
first rank commits when all notes are there.
"""

import atexit
import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from passes.errors import CheckpointError
from transpiler.checkpoint import folder
from transpiler.checkpoint.manifest import note_name
from transpiler.checkpoint.refusals import collective, failure
from transpiler.checkpoint.writing import ADVICE, CALL, Save, warn_of_nan
from transpiler.cluster import exits, session
from transpiler.comm.channels import Arrays
from transpiler.comm.peers import Peers
from transpiler.runtime.whole_steps import between_steps

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 30.0  # for the other ranks to finish writing, once the job has failed
_pending: list[tuple[Save, Future[list[str]]]] = []
_is_hopeless = threading.Event()  # some rank could not even leave its note


def start(save: Save, copies: list[Arrays], held: contextlib.ExitStack) -> None:
    """`held` has the lock on the save's subfolder. Python joins the thread before it exits."""
    _is_hopeless.clear()
    pool = ThreadPoolExecutor(1, "checkpoint")
    _pending.append((save, pool.submit(_finish, save, copies, held, session.current().peers)))
    pool.shutdown(wait=False)


def wait() -> None:
    """Returns when the last save is the checkpoint, or raises its error. Every rank calls it."""
    if not _pending:
        return
    save, result = _pending[0]
    with between_steps(CALL):
        with collective(CALL) as written:
            error = result.exception() if save.rank else None
            written.own = error and _not_written(save, error)
        if any(written.all):
            _is_hopeless.set()
        with collective(CALL, advice=ADVICE) as ended:
            result.exception()  # a Ctrl-C up to here leaves the save pending
            _pending.clear()
            for message in filter(None, written.all):
                raise CheckpointError(message)
            ended.own = result.result()
    warn_of_nan(ended.all[0], save.path)


def _finish(
    save: Save, copies: list[Arrays], held: contextlib.ExitStack, peers: Peers | None
) -> list[str]:
    try:
        with held:
            note: Any
            try:
                note = save.write(copies.pop(0) for _ in range(len(copies)))
            except Exception as error:
                note = _not_written(save, error)
            (save.target / note_name(save.rank)).write_text(json.dumps(note))
            if save.rank:
                return []
            notes = list(_notes(save, peers))
            for each in notes:
                if isinstance(each, str):
                    raise CheckpointError(each)
            return save.commit(notes)
    finally:
        if not save.rank:
            folder.tidy(save.path)


def _not_written(save: Save, error: BaseException) -> str:
    return f"Rank {save.rank} could not write. {failure(CALL, error, ADVICE)}"


def _notes(save: Save, peers: Peers | None) -> Iterator[Any]:
    deadline = time.monotonic() + (peers.timeout if peers else 0.0)
    for rank in range(save.ranks):
        path = save.target / note_name(rank)
        while True:
            if peers and peers.fault and peers.fault.fatal:
                grace = 0.0 if peers.fault.rank == rank else _GRACE_SECONDS
                deadline = min(deadline, time.monotonic() + grace)
            is_late = time.monotonic() >= deadline or _is_hopeless.is_set()
            # Listing the folder makes a network file system look again.
            with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
                if path.name in os.listdir(save.target):
                    yield json.loads(path.read_text())
                    break
            if is_late or not save.target.is_dir():
                raise CheckpointError(f"Rank {rank} did not finish its part of a save. {ADVICE}")
            time.sleep(_POLL_SECONDS)
        path.unlink()


def _report_at_exit() -> None:
    for save, result in _pending:
        if error := result.exception():
            print(f"CheckpointError: {failure(CALL, error, ADVICE)}", file=sys.stderr)
            session.current().close(error)
            exits.exit_now(failed=True)
        warn_of_nan(result.result(), save.path)


atexit.register(_report_at_exit)  # after the session's, so that it runs before the job is left
os.register_at_fork(after_in_child=_pending.clear)

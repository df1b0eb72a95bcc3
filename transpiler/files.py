"""How files are written: whole or not at all, and never more readable than what they replace."""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

_UNFINISHED = re.compile(r"\.[0-9a-f]{16}\.unfinished")
# NFS answers EBADF for an exclusive lock on a folder.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EBADF)


@contextlib.contextmanager
def replacing(path: Path, like: Iterable[Path] = ()) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block ends, with the permissions of both.

    A link at `path` is replaced, and what it leads to stays. What killed writes left in the folder
    is deleted.
    """
    check_replaceable(path)
    _sweep(path.parent)
    while True:  # a rival's sweep can take the file until it is locked
        unfinished = path.with_name(f".{secrets.token_hex(8)}.unfinished")
        with created(unfinished, [path, *like]) as file:
            lock(file.fileno(), fcntl.LOCK_EX)
            if unfinished.exists():
                yield file
                file.flush()
                os.fsync(file.fileno())
                os.replace(unfinished, path)
                break
    flush(path.parent)


@contextlib.contextmanager
def created(path: Path, like: Iterable[Path] = ()) -> Iterator[BinaryIO]:
    """A new file with the permissions of those that it is `like`. A failure deletes it."""
    like = [each for each in like if each.exists()]
    mode = 0o600 if like else 0o666
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        try:
            copy_permissions(like, path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        except BaseException:
            path.unlink(missing_ok=True)
            raise


def write_text(path: Path, text: str) -> None:
    """Like `Path.write_text`, it follows a link, and writes to a pipe or a terminal."""
    if path.exists() and not path.is_file():
        path.write_text(text, encoding="utf-8")
        return
    with replacing(Path(os.path.realpath(path))) as file:
        file.write(text.encode())


def holds_other_than(path: Path, start: re.Pattern[bytes]) -> bool:
    """Whether a file with some content is there, which does not `start` as its kind does."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(1024)
    return bool(head) and not start.match(head)


def check_replaceable(path: Path) -> None:
    """A rename or a deletion would get around the protection of a file, so this asks first."""
    if not path.exists():
        return
    if not os.access(path, os.W_OK) and path.exists():  # another job may just have deleted it
        raise PermissionError(errno.EACCES, "It is write-protected", str(path))
    above = path.parent.resolve() / path.name
    if any(each.name == "snapshots" and each.with_name("blobs").is_dir() for each in above.parents):
        raise PermissionError(errno.EACCES, "It is a download in Hugging Face's cache", str(path))


def copy_permissions(sources: Iterable[Path], target: Path) -> None:
    """Gives `target` the first source's owner and access list, and the rights that all have."""
    found = {path: path.stat() for path in sources if path.exists()}
    if not found:
        return
    first, mode = next(iter(found)), 0o7777
    for each in found.values():
        mode &= stat.S_IMODE(each.st_mode)
    for owner in ((-1, found[first].st_gid), (found[first].st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(target, *owner)
    if any(each.st_gid != target.stat().st_gid for each in found.values()):
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3  # another group counts among the others
    with contextlib.suppress(OSError):  # some file systems have no modes
        shutil.copystat(first, target)
        target.chmod(mode)
        os.utime(target)


def lock(descriptor: int, operation: int) -> None:
    """`flock`, where the file system has it."""
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise


def flush(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # the file system has no such call
            raise
    finally:
        os.close(descriptor)


def _sweep(folder: Path) -> None:
    """A write that is still running holds a lock on its file."""
    for name in filter(_UNFINISHED.fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError), (folder / name).open("rb") as file:
            lock(file.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB)
            (folder / name).unlink()

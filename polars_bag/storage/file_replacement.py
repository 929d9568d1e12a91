"""Replacement of a file's content that preserves its permissions, atomically where possible."""

import contextlib
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from polars_bag.runtime.checks import InputError


def replace_file(path: Path, chunks: Sequence[bytes]) -> None:
    """Write `chunks` to a temporary file and rename it, so a failure leaves `path` unchanged."""
    path = path.resolve()  # replace a symlink's target, not the symlink
    if path.exists() and not path.is_file():
        raise InputError(f"`path` must name a file, but {str(path)!r} is a directory or a device")
    # A rename needs no write permission on the file, and `os.access` always succeeds for root.
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, "the file is read-only", str(path))
    temporary_path = path.with_name(f".{path.name[:40]}.polars_bag-{secrets.token_hex(8)}.tmp")
    opener = partial(os.open, mode=0o600 if path.exists() else 0o666)
    try:
        with open(temporary_path, "xb", opener=opener) as file:
            can_rename = not path.exists() or _copy_permissions(path, temporary_path)
            if can_rename:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
        if can_rename:
            temporary_path.replace(path)
        else:
            _overwrite_in_place(path, chunks)
    except OSError as error:  # report `path` instead of the temporary path
        raise type(error)(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def _copy_permissions(source_path: Path, target_path: Path) -> bool:
    """Copy the owner, group and mode of `source_path` to `target_path`.

    Return False if `target_path` cannot be given equivalent permissions.
    """
    source_stat = source_path.stat()
    target_stat = target_path.stat()
    if source_stat.st_gid != target_stat.st_gid and not _try_chown(
        target_path, -1, source_stat.st_gid
    ):
        group_bits = (source_stat.st_mode & stat.S_IRWXG) >> 3
        other_bits = source_stat.st_mode & 0o7
        # The group is irrelevant only if its members have the same access as all other users.
        if (
            group_bits != other_bits
            or source_stat.st_uid != target_stat.st_uid
            or _has_acl(source_path)
        ):
            return False
    if source_stat.st_uid != target_stat.st_uid:
        _try_chown(target_path, source_stat.st_uid, -1)  # only root may change the owner
    shutil.copystat(source_path, target_path)
    return True


def _try_chown(path: Path, uid: int, gid: int) -> bool:
    try:
        os.chown(path, uid, gid)
    except OSError as error:
        # EINVAL: the id has no mapping in this user namespace, as in a rootless container.
        if isinstance(error, PermissionError) or error.errno == errno.EINVAL:
            return False
        raise
    return True


def _has_acl(path: Path) -> bool:
    """Return whether `path` has a POSIX ACL, in which case its group bits are only a mask."""
    with contextlib.suppress(AttributeError, OSError):  # no extended attributes
        return "system.posix_acl_access" in os.listxattr(path)
    return False


def _overwrite_in_place(path: Path, chunks: Sequence[bytes]) -> None:
    """Overwrite `path`, preserving its inode and group. Not atomic; rolls back on an exception."""

    def write_content(content: Sequence[bytes]) -> None:
        # Truncate last, so that a rollback on a full disk needs no new blocks.
        with os.fdopen(os.open(path, os.O_WRONLY), "wb") as file:
            file.writelines(content)
            file.truncate()
            os.fsync(file.fileno())

    previous_content = path.read_bytes() if os.access(path, os.R_OK) else None
    try:
        write_content(chunks)
    except BaseException:
        if previous_content is not None:
            write_content([previous_content])
        raise

"""Puts new files into a model's folder all together, or not at all."""

import contextlib
import ctypes
import fcntl
import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

CONFIG_NAME = "config.json"
_STAGING_PREFIX = ".blockscale-save-"
_JOURNAL_NAME = "moves.json"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2

Move = tuple[str, str]  # From and to, relative to the model's folder.


def _lock(descriptor: int, wait_s: float) -> bool:
    deadline = time.monotonic() + wait_s
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
        else:
            return True


@contextlib.contextmanager
def _locked(folder: Path, wait_s: float = 10) -> Iterator[bool]:
    """Yields whether the lock was taken. Some file systems have none, and the caller's own shell may hold this one."""
    with contextlib.ExitStack() as stack:
        taken = False
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            taken = _lock(descriptor, wait_s)
        yield taken


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def _move_all(folder: Path, moves: Iterable[Move]) -> None:
    """Skips the moves that are already done, so it can start from any point."""
    for old, new in moves:
        if os.path.lexists(folder / old) and not os.path.lexists(folder / new):
            (folder / old).rename(folder / new)


def _undo(folder: Path, moves: list[Move]) -> None:
    _move_all(folder, ((new, old) for old, new in reversed(moves)))


def _exchange(first: Path, second: Path) -> None:
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2 is None or renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE):
        raise OSError(ctypes.get_errno(), f"cannot exchange {first} and {second}")


def _sibling_prefix(folder: Path) -> str:
    return f"{_STAGING_PREFIX}{os.fsdecode(os.fsencode(folder.name)[:128])}-"


def _link_outcome(folder: Path, staging: Path, stale: set[str], stand_in: Path) -> None:
    """Fills `stand_in` with hard links, so that it is what `folder` will become."""

    def left_out(parent: str, names: list[str]) -> list[str]:
        is_top = parent == str(folder)
        return [name for name in names if is_top and (name in stale or name.startswith(_STAGING_PREFIX))]

    shutil.copytree(folder, stand_in, symlinks=True, ignore=left_out, copy_function=os.link)
    for path in (staging / "new").iterdir():
        os.link(path, stand_in / path.name)


@contextlib.contextmanager
def _behind_a_stand_in(folder: Path, staging: Path, stale: set[str]) -> Iterator[Path]:
    """Yields where `folder` is while its files are moved one by one. Meanwhile its path shows the finished folder.

    It comes back afterwards, so it stays the same folder to any process that is inside it. A mount point cannot leave
    its place, and some file systems have no hard links or no exchange. Those rely on the journal.
    """
    sibling = folder.parent / (_sibling_prefix(folder) + secrets.token_hex(4))
    identity = folder.stat()
    try:
        with contextlib.suppress(OSError):
            _link_outcome(folder, staging, stale, sibling)
            linked = set(sibling.rglob("*"))
            _exchange(folder, sibling)
        yield folder if os.path.samestat(folder.stat(), identity) else sibling
    finally:
        if not os.path.samestat(folder.stat(), identity):
            _exchange(folder, sibling)
            # Another process may have written into the stand-in.
            added = [str(path.relative_to(sibling)) for path in sorted(set(sibling.rglob("*")) - linked)]
            _move_all(folder, [(str(sibling / name), name) for name in added])
        shutil.rmtree(sibling, ignore_errors=True)


def _commit(folder: Path, staging: Path, superseded: Iterable[str]) -> None:
    """The config leaves first and arrives last, so no loader ever pairs it with the other model's tensors."""
    new = sorted((path.name for path in (staging / "new").iterdir()), key=lambda name: name == CONFIG_NAME)
    stale = {name for name in (*superseded, *new) if os.path.lexists(folder / name)}
    for name in stale:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder, so the model's file of that name cannot be saved")
        if name in new and not (folder / name).is_symlink():
            with contextlib.suppress(OSError):
                shutil.copymode(folder / name, staging / "new" / name)
    old = sorted(stale, key=lambda name: name != CONFIG_NAME)
    moves = [(name, f"{staging.name}/old/{number}") for number, name in enumerate(old)]
    moves += [(f"{staging.name}/new/{name}", name) for name in new]
    (staging / "old").mkdir()
    (staging / "moves.tmp").write_text(json.dumps(moves))
    _sync(staging / "moves.tmp")
    (staging / "moves.tmp").rename(staging / _JOURNAL_NAME)
    with _behind_a_stand_in(folder, staging, stale) if stale else contextlib.nullcontext(folder) as root:
        try:
            _move_all(root, moves)
            _sync(root)
        except BaseException:
            _undo(root, moves)
            raise


def _discard(folder: Path, staging: Path) -> None:
    """If its commit stopped half way, the old files go back first."""
    if (staging / _JOURNAL_NAME).exists():
        if not os.path.lexists(folder / CONFIG_NAME):
            _undo(folder, json.loads((staging / _JOURNAL_NAME).read_text()))
        (staging / _JOURNAL_NAME).unlink()
    shutil.rmtree(staging, ignore_errors=True)


def _abandoned(parent: Path, prefix: str) -> Iterator[Path]:
    """The staging folders of saves that were killed. A live save holds a lock on its own."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        for path in list(parent.iterdir()):
            if path.name.startswith(prefix) and len(path.name) == len(prefix) + 8:
                with _locked(path, wait_s=0) as taken:
                    if taken:
                        yield path


def restore_after_kill(folder: Path) -> None:
    """Puts the old model back, if a save was killed while it moved its files in."""
    if not os.path.lexists(folder / CONFIG_NAME):
        for staging in _abandoned(folder, _STAGING_PREFIX):
            _discard(folder, staging)


@contextlib.contextmanager
def staged(path: str | os.PathLike[str], superseded: Callable[[Path], Iterable[str]]) -> Iterator[Path]:
    """Yields an empty folder, whose files reach `path` if the block succeeds. They must include the config.

    `superseded` names the files of an existing folder that must go although no new file has their name.
    """
    folder = Path(path).resolve()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{path} is a file, but a model is saved into a folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    token = secrets.token_hex(4)
    with contextlib.ExitStack() as stack:
        with _locked(folder.parent):
            for left in _abandoned(folder, _STAGING_PREFIX):
                _discard(folder, left)
            for left in _abandoned(folder.parent, _sibling_prefix(folder)):
                shutil.rmtree(left, ignore_errors=True)
            inside, beside = folder / (_STAGING_PREFIX + token), folder.parent / (_sibling_prefix(folder) + token)
            staging = inside if folder.exists() else beside
            stack.callback(lambda: _discard(folder, staging))
            (staging / "new").mkdir(parents=True)
            stack.enter_context(_locked(staging))
        yield staging / "new"

        for written in [*(staging / "new").iterdir(), staging / "new"]:
            _sync(written)
        with _locked(folder.parent):
            if not folder.exists():
                (staging / "new").rename(folder)
                return
            if staging == beside:  # Another process has made the folder since.
                staging = staging.rename(inside)
            _commit(folder, staging, superseded(folder))

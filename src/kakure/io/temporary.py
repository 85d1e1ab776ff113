"""Temporary files, which are also removed when a signal terminates the process."""

import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_owner_pids: dict[Path, int] = {}  # A forked child must not remove its parent's files.


def register_path(path: Path) -> None:
    """Remove `path` on SIGTERM or SIGHUP, unless the program handles or ignores the signal."""
    _owner_pids[path] = os.getpid()
    _replace_handlers(signal.SIG_DFL, _terminate)


def remove_path(path: Path) -> None:
    if _owner_pids.get(path) == os.getpid():
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()
    _owner_pids.pop(path, None)
    if not _owner_pids:
        _replace_handlers(_terminate, signal.SIG_DFL)


def _replace_handlers(old: object, new: signal._HANDLER) -> None:
    for signal_number in _SIGNALS:
        if signal.getsignal(signal_number) is old:
            with suppress(ValueError):  # Only the main thread can set a handler.
                signal.signal(signal_number, new)


def _terminate(signal_number: int, frame: object) -> None:
    for path in list(_owner_pids):
        remove_path(path)
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)

"""Which logs are listening.

A recording belongs to the process, not to a thread or a context: autograd runs a backward pass on
worker threads of its own, which inherit neither.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from boxlift.runtime.log import Fallback, Launch, Log

open_logs: tuple[Log, ...] = ()
"""Replaced whole, so that a launch can read it without a lock."""
_replacing = threading.Lock()


@contextmanager
def record() -> Iterator[Log]:
    """Collects every launch and fallback that any thread makes inside the `with`. Recordings nest.

    On the emulator the log keeps the launches' arrays alive, so that they can be repeated.
    """
    global open_logs
    log = Log()
    with _replacing:
        open_logs = (*open_logs, log)
    try:
        yield log
    finally:
        with _replacing:
            open_logs = tuple(other for other in open_logs if other is not log)


def note_launch(launch: Launch) -> None:
    for log in open_logs:
        log.launches.append(launch)


def note_fallback(op: str, reason: str) -> None:
    """Tells the open recordings that `op` was left to PyTorch."""
    for log in open_logs:
        log.fallbacks.append(Fallback(op, reason))

"""Locks that survive a fork."""

from __future__ import annotations

import os
import threading


def fork_safe_lock() -> threading.RLock:
    """A fork waits for it, so a child inherits neither a lock that nobody will release nor work that is half done.

    A fork acquires the newest lock first. To avoid deadlock, a holder may take only those of modules that it imports.
    """
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock

"""The interpreter swaps Triton's language for its own while it runs, so nothing may compile meanwhile."""

import os
import threading

LANGUAGE_LOCK = threading.RLock()

# A child must not inherit the lock from a thread that it does not have, nor the language half swapped.
os.register_at_fork(
    before=LANGUAGE_LOCK.acquire, after_in_parent=LANGUAGE_LOCK.release, after_in_child=LANGUAGE_LOCK.release
)

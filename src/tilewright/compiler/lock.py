"""The interpreter swaps Triton's language for its own while it runs, so nothing may compile meanwhile."""

from tilewright.core.locks import fork_safe_lock

LANGUAGE_LOCK = fork_safe_lock()

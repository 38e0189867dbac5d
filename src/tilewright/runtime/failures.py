"""Why a kernel has no launcher, and whether a later call should try again."""

from __future__ import annotations

from subprocess import CalledProcessError
from typing import NoReturn

from tilewright.compiler.driver import DriverError


class CompileFailure(Exception):
    """A kernel did not compile or load. The cause is chained."""

    def __init__(self, transient: bool) -> None:
        self.transient = transient


class FailedLoad:
    """The last error in preparing one kernel."""

    def __init__(self, error: Exception, earlier: FailedLoad | None) -> None:
        self._error, self._transient = error, is_transient(error)
        self._requests: int = earlier._requests if earlier else 1
        # A traceback would keep the first caller's frames alive, and with them its tensors and its model.
        link: BaseException | None = error
        while link:
            link.__traceback__, link.__context__ = None, None
            link = link.__cause__

    def is_due_for_retry(self) -> bool:
        """At the 2nd, 4th, 8th... request for the kernel, so that a cause that does not pass costs few compiles."""
        self._requests += 1
        return self._transient and self._requests.bit_count() == 1

    def raise_again(self) -> NoReturn:
        raise CompileFailure(self._transient) from self._error


def is_transient(error: BaseException | None) -> bool:
    """Whether the cause lies in the machine's state, such as a full disk or a killed compiler, and not in the code."""
    killed = isinstance(error, CalledProcessError) and error.returncode < 0
    if killed or isinstance(error, OSError | MemoryError | DriverError):
        return True
    return error is not None and is_transient(error.__cause__ or error.__context__)

"""Turn SIGINT, SIGTERM and SIGHUP into exceptions, at moments when a run can still be saved.

The user's code sees no difference: its own handlers stay in charge, and a forked child has the default ones.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import FrameType
from typing import Any

from ...log import logger

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class _Handler:
    """Handles one signal in place of `previous`, until it is removed."""

    def __init__(self, number: int, action: Callable[[int, FrameType | None], None]) -> None:
        _remove_handlers_in_forked_children()
        self.number = number
        self.action = action
        self.active = True
        self.previous: Any = signal.getsignal(number)
        signal.signal(number, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # Other code may have kept this handler, and put it back after it was removed.
        if self.active:
            self.action(number, frame)
        elif callable(self.previous):
            self.previous(number, frame)
        else:
            signal.signal(number, self.previous)
            signal.raise_signal(number)

    def remove(self) -> None:
        """Put the previous handler back, unless other code has installed its own since."""
        self.active = False
        current = signal.getsignal(self.number)
        while isinstance(current, _Handler) and not current.active:
            current = current.previous
            signal.signal(self.number, current)


@cache
def _remove_handlers_in_forked_children() -> None:
    """Register the fork hooks. Signals are blocked across the fork, or Python would drop one sent to a new child."""
    forking = threading.local()

    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore_handlers() -> None:
        for number in signal.valid_signals():
            while isinstance(handler := signal.getsignal(number), _Handler):
                handler.remove()
        unblock()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore_handlers)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def stop_exception(number: int) -> BaseException:
    """Return the exception that ends a process with the exit status that the signal would give it."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def other_handlers_deferred() -> Iterator[None]:
    """Run other code's signal handlers after the block, because they may raise: an alarm's, or the data loader's."""
    received: dict[int, FrameType | None] = {}
    handlers = []
    for number in signal.valid_signals() if _on_main_thread() else ():
        current = signal.getsignal(number)
        if callable(current) and not isinstance(current, _Handler):
            handlers.append(_Handler(number, received.__setitem__))
    try:
        yield
    finally:
        for handler in handlers:
            handler.remove()
        for waiting, frame in received.items():
            current = signal.getsignal(waiting)
            if callable(current):
                current(waiting, frame)


class StopSignals:
    """Receives the stop signals that have their default handler, and raises them when it is safe.

    `number` is the signal that was received, or 0. It stays set until the outermost block ends, so a stop that a bare
    `except:` has swallowed is raised again.
    """

    def __init__(self) -> None:
        self.number = 0
        self._received_at = 0.0
        self._handlers: list[_Handler] = []
        self._depth = 0
        self._may_interrupt = False
        self._held = False

    @property
    def seconds_waiting(self) -> float:
        return time.monotonic() - self._received_at if self.number else 0.0

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Let the block finish before a stop is raised. Blocks nest, and an inner one can be `interruptible`."""
        may_interrupt = self._may_interrupt
        self._may_interrupt = False
        self._depth += 1
        try:
            self._install()
            yield
        except Exception as error:
            if self.number and self._depth == 1:
                # A caller that catches the error and tries again must not make the process outlive the signal.
                logger.error("While stopping: %r", error)
                raise stop_exception(self.number) from error
            raise
        finally:
            self._depth -= 1
            self._may_interrupt = may_interrupt
            last_signal = self._uninstall() if self._depth == 0 else 0
        if last_signal:
            raise stop_exception(last_signal)
        self.check()

    @contextmanager
    def interruptible(self, enabled: bool = True) -> Iterator[None]:
        """Within a `deferred` block, raise a stop as soon as it arrives, except between `hold` and `release`."""
        may_interrupt = self._may_interrupt
        try:
            self._may_interrupt = enabled
            self.release()
            yield
        finally:
            self._may_interrupt = may_interrupt

    def hold(self) -> None:
        self._held = True

    def release(self) -> None:
        self._held = False
        self.check()

    def check(self) -> None:
        """Raise a stop that is waiting, if it may be. Also take back a signal that other code has reset to default."""
        self._install()
        if self.number and self._may_interrupt and not self._held:
            raise stop_exception(self.number)

    def _receive(self, number: int, _frame: FrameType | None) -> None:
        if not self.number:
            self.number = number
            self._received_at = time.monotonic()
            self._ignore_dead_workers()
            self.check()
        elif number == signal.SIGINT:
            # Schedulers and launchers both send SIGTERM, and the second must not break into the clean-up of the first.
            self.check()

    def _ignore_dead_workers(self) -> None:
        """Keep torch's SIGCHLD handler from raising: a signal to the process group kills the loader's workers too."""

        def reap(number: int, frame: FrameType | None) -> None:
            with suppress(RuntimeError):
                previous(number, frame)

        previous: Any = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
        if callable(previous):
            self._handlers.append(_Handler(signal.SIGCHLD, reap))

    def _install(self) -> None:
        if self._depth and _on_main_thread():
            for number in STOP_SIGNALS:
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._handlers.append(_Handler(number, self._receive))

    def _uninstall(self) -> int:
        """Restore the handlers, and return the signal that was received."""
        while self._handlers:
            self._handlers.pop().remove()
        number = self.number
        self.number = 0
        self._held = False
        return number

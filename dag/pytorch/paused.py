"""A forward pass that a hook can pause, so that its caller decides later whether it goes on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from greenlet import getcurrent, greenlet

Pause = Callable[[Any], object]


class ForwardPass:
    """Runs `forward(pause)` on this thread, until that calls `pause(value)` or returns.

    A thread of its own would lose the caller's CUDA stream, and running again would repeat the head.
    Leaving the block ends a paused pass with GreenletExit, which the model's own handlers let by.
    """

    def __init__(self, forward: Callable[[Pause], Any]) -> None:
        caller = getcurrent()
        self._pass = greenlet(forward)
        self._pass.gr_context = caller.gr_context
        self.value = self._pass.switch(caller.switch)  # what it paused with, or else its result

    @property
    def paused(self) -> bool:
        return not self._pass.dead

    def finish(self) -> Any:
        """Resumes the pass if it is paused, and returns the model's result."""
        return self._pass.switch() if self.paused else self.value

    def __enter__(self) -> ForwardPass:
        return self

    def __exit__(self, *_: object) -> None:
        if self.paused:
            self._pass.throw()

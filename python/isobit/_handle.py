"""Lifetimes of C objects: none is used after it is closed, by two threads at once, or inside its own call."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from isobit.errors import InvalidError

if TYPE_CHECKING:
    from typing_extensions import Self


class _Turns:
    """Shared by a runtime and all that is made on it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.busy = False
        self.process = os.getpid()
        self.abandoned: deque[Handle] = deque()


class Handle:
    """A pointer, and how to close it. Closing it closes its children first."""

    def __init__(self, name: str, pointer: Any, close: Callable[[Any], None], parent: "Handle | None" = None):
        self._name, self._pointer, self._close, self._parent = name, pointer, close, parent
        self._children: list[Handle] = []
        self._turns: _Turns = parent._turns if parent else _Turns()
        if parent:
            parent._children.append(self)

    @property
    def pointer(self) -> Any:
        """Valid during a turn."""
        if self._pointer is None:
            raise InvalidError(f"the {self._name} is closed")
        return self._pointer

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Waits until no other thread is using the runtime."""
        turns = self._turns
        if turns.process != os.getpid():
            raise InvalidError(f"the {self._name} was opened before a fork; open another in this process")
        with turns.lock:
            if turns.busy:
                raise InvalidError(f"the {self._name} cannot be used or closed from one of its callbacks")
            try:
                turns.busy = True
                yield
                while turns.abandoned:
                    turns.abandoned.popleft().release()
            finally:
                turns.busy = False

    def release(self) -> None:
        """Closes the object, during a turn."""
        while self._children:
            self._children[-1].release()
        pointer, self._pointer = self._pointer, None
        if self._parent and self in self._parent._children:
            self._parent._children.remove(self)
        if pointer is not None:
            self._close(pointer)

    def close_with(self, owner: object) -> "Handle":
        """Closes the object once `owner` is garbage."""
        weakref.finalize(owner, self._abandon).atexit = False
        return self

    def _abandon(self) -> None:
        # The collector can run in the middle of a turn, and must not wait. The turn's end does the work then.
        turns = self._turns
        turns.abandoned.append(self)
        if turns.process == os.getpid() and turns.lock.acquire(blocking=False):
            try:
                if not turns.busy:
                    with self.turn():
                        pass
            finally:
                turns.lock.release()


class Closable:
    _handle: Handle

    def close(self) -> None:
        """Frees the memory now, which otherwise happens when the object is garbage."""
        with self._handle.turn():
            self._handle.release()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled; open another")

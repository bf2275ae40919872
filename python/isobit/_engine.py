"""A model's one engine, which all calls, streams and threads share.

Whoever waits for a request steps the engine, and hands each event to the request that it belongs to.
"""

import itertools
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from isobit._binding import check, create, ffi, lib
from isobit._handle import Handle
from isobit.errors import DivergedError, InvalidError, Stopped

_LEAST_CONTEXT = 256


def _reader(kind: str, **codes: str) -> struct.Struct:
    """Reads these members of a C struct, which must be in its order. That is many times faster than cffi."""
    layout = "="
    for name, code in codes.items():
        layout += f"{ffi.offsetof(kind, name) - struct.calcsize(layout)}x{code}"
    return struct.Struct(f"{layout}{ffi.sizeof(kind) - struct.calcsize(layout)}x")


_EVENT = _reader("iso_event", tag="Q", id="i", logprob="f", shaped_logprob="f", entropy="f", finish="i")
_TAGS = itertools.count()


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Request:
    """An iso_request, and what has come of it so far."""

    def __init__(self, ids: list[int], members: dict[str, Any], memory: object = None):
        """`memory` is whatever `members` points to."""
        self.ids, self.tag = ids, next(_TAGS)
        self._memory = ffi.new("int32_t[]", ids), memory
        own = {"prompt": self._memory[0], "prompt_length": len(ids), "tag": self.tag}
        self.struct = ffi.new("iso_request *", members | own)
        self.rows: list[tuple[int, float, float, float]] = []  # id, logprob, shaped_logprob, entropy
        self.alternatives: list[dict[int, float]] | None = [] if self.struct.alternatives else None
        self.finish: int = lib.ISO_FINISH_NONE
        self.error: Exception | None = None
        self.watched = False

    def has(self, rows: int | None) -> bool:
        return bool(self.finish or self.error or (rows and len(self.rows) >= rows))

    def meets_stop(self) -> bool:
        """Asked after each token but an end token, if the request is `watched`."""
        return False


class Engine:
    """Opens an iso_engine when one is first needed, and a larger one when that is."""

    def __init__(self, model: Handle, max_positions: int, max_batch: int, options: dict[str, Any]):
        if not 1 <= max_batch <= lib.ISO_MAX_SEQUENCES:
            raise InvalidError(f"max_batch is {max_batch}, but must be from 1 to {lib.ISO_MAX_SEQUENCES}")
        self._model, self._max_positions, self._max_batch = model, max_positions, max_batch
        self._options = ffi.new("iso_engine_options *", options)
        self._handle: Handle | None = None
        self._waiting: deque[Request] = deque()
        self._submitted: dict[int, Request] = {}
        self._dropped: deque[Request] = deque()
        self._events, self._count = ffi.new("iso_event **"), ffi.new("int *")

    def start(self, requests: Sequence[Request]) -> None:
        """Queues all of them, or none if one is refused. Whoever starts requests drops them in the end."""
        length = max((len(r.ids) + r.struct.max_tokens for r in requests), default=1)
        with self._model.turn():
            self._forget_dropped()
            engine = self._fit(length, len(requests) + len(self._submitted) + len(self._waiting))
            for request in requests:
                check(lib.iso_engine_check(engine, request.struct))
            self._waiting.extend(requests)

    def drop(self, requests: Sequence[Request]) -> None:
        """Takes no turn, since the collector may close a stream in the middle of one."""
        self._dropped.extend(request for request in requests if not request.finish)

    def wait(self, request: Request, rows: int | None = None) -> None:
        """Returns once the request is finished, or has that many rows."""
        while True:
            # Outside a turn, another thread may be halfway through delivering an event.
            with self._model.turn():
                if not request.has(rows):
                    self._step()
                if request.has(rows):
                    break
        if request.error:
            raise request.error

    def run(self, requests: Sequence[Request]) -> None:
        try:
            self.start(requests)
            for request in requests:
                self.wait(request)
        finally:
            self.drop(requests)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A turn with no request under way. So each reply comes from one set of weights."""
        with self._model.turn():
            self._drain()
            yield

    @contextmanager
    def idle(self, length: int, count: int) -> Iterator[Any]:
        """The same, with an iso_engine for `count` texts of up to `length` tokens."""
        with self.paused():
            yield self._fit(length, count)

    def release(self) -> None:
        """Frees the cache, while paused."""
        handle, self._handle = self._handle, None
        if handle:
            handle.release()

    def _fit(self, length: int, count: int) -> Any:
        if length > self._max_positions:
            raise InvalidError(f"the text has {length} tokens, but the context holds {self._max_positions}")
        options, count = self._options, min(max(count, 1), self._max_batch)
        if self._handle and length <= options.context and count <= options.sequences:
            return self._handle.pointer
        self._drain()
        kept = (options.context, options.sequences) if self._handle else (_LEAST_CONTEXT, 1)
        self.release()
        # Growing by doubling, a conversation seldom loses its cached prefix to a new engine.
        most = max(length, min(self._max_positions, options.cache_tokens or self._max_positions))
        options.context = min(max(_power_of_two(length), kept[0]), most)
        options.sequences = min(max(_power_of_two(count), kept[1]), self._max_batch)
        pointer = create("iso_engine", lib.iso_engine_open, self._model.pointer, options)
        self._handle = Handle("model", pointer, lib.iso_engine_close, self._model)
        return pointer

    def _drain(self) -> None:
        self._forget_dropped()
        while self._submitted or self._waiting:
            self._step()

    def _cancel(self, tag: int) -> None:
        if self._handle and self._submitted.pop(tag, None):
            lib.iso_engine_cancel(self._handle.pointer, tag)

    def _forget_dropped(self) -> None:
        if not self._dropped:
            return
        tags = {self._dropped.popleft().tag for _ in range(len(self._dropped))}
        self._waiting = deque(request for request in self._waiting if request.tag not in tags)
        for tag in tags:
            self._cancel(tag)

    def _step(self) -> None:
        assert self._handle
        engine = self._handle.pointer
        try:
            self._forget_dropped()
            # Only those that may start next are copied into the engine.
            while self._waiting and len(self._submitted) < 2 * self._options.sequences:
                request = self._submitted[self._waiting[0].tag] = self._waiting[0]
                self._waiting.popleft()
                check(lib.iso_engine_submit(engine, request.struct))
            check(lib.iso_engine_step(engine, self._events, self._count))
            self._deliver(self._events[0], self._count[0])
        except BaseException as error:
            # Events may be lost, so no request can go on.
            for tag, request in list(self._submitted.items()):
                request.error = Stopped(f"a pass that this request shared was ended by {error!r}")
                self._cancel(tag)
            raise

    def _deliver(self, events: Any, count: int) -> None:
        submitted = self._submitted
        for index, event in enumerate(_EVENT.iter_unpack(ffi.buffer(events, count * _EVENT.size))):
            request, finish = submitted.get(event[0]), event[5]
            if not request:
                continue
            if finish == lib.ISO_FINISH_DIVERGED:
                request.error = DivergedError("the model's output is not finite; its weights may be damaged")
            elif event[1] >= 0:
                request.rows.append(event[1:5])
                if request.alternatives is not None:
                    others = events[index].alternatives[0 : events[index].alternative_count]
                    request.alternatives.append({other.id: other.value for other in others})
                if request.watched and finish != lib.ISO_FINISH_STOP and request.meets_stop():
                    finish = lib.ISO_FINISH_STOP
            if finish:
                request.finish = finish
                self._cancel(request.tag)

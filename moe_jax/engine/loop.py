"""The one thread that touches an engine. Every other thread, and every finaliser, sends it messages.

Python raises Ctrl-C only in the main thread, so nothing that happens here can be left half done.
"""

import logging
import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from moe_jax.engine.engine import Engine
from moe_jax.engine.frontend.params import SamplingParams
from moe_jax.engine.frontend.prompts import Prompt
from moe_jax.engine.request import Mailbox, Request, RequestId, RequestMaker, Update
from moe_jax.errors import MoEJaxError
from moe_jax.sharding.hosts import Channel
from moe_jax.text.images import Image
from moe_jax.text.replies import ReplyForm

logger = logging.getLogger(__name__)


# A finaliser may run on a thread that the loop is itself waiting for, so its wait for the loop needs a timeout.
_FINALISER_SECONDS = 10

type Reply = queue.SimpleQueue[tuple[Any, BaseException | None]]


class _Add(NamedTuple):
    """Queue these requests."""

    requests: Sequence[Request]


class _Abort(NamedTuple):
    """Cancel these requests."""

    ids: Sequence[RequestId]


class _Run(NamedTuple):
    """Run a function between two steps."""

    function: Callable[[Engine], Any]
    reply: Reply


class _Wait(NamedTuple):
    """Run steps until `done` says so, or until no request is left. With no `done`, run one."""

    done: Callable[[], object] | None
    reply: Reply


type _Command = _Add | _Abort | _Run | _Wait | None  # None closes the engine, and ends the thread.


class Loop:
    """A thread-safe handle on the thread that runs an engine. Dropping the last reference closes it.

    Steps run only while some caller waits for them. So the model's owner can train it between calls, and hosts that
    make the same calls run the same steps. After `run_freely`, steps run whenever there is a request.
    """

    def __init__(self, make_engine: Callable[[], Engine]) -> None:
        self._worker = worker = _Worker()
        started: Reply = queue.SimpleQueue()
        arguments = [make_engine], started, jax.config.jax_default_device
        self._thread = threading.Thread(target=worker.run, args=arguments, name="moe_jax-engine", daemon=True)
        weakref.finalize(self, _stop, worker, self._thread, _FINALISER_SECONDS)
        self._thread.start()
        _result(started)

    def close(self) -> None:
        _stop(self._worker, self._thread, None)

    @property
    def engine(self) -> Engine:
        """The engine. Other threads may only read what steps do not change, and must use `call` for the rest."""
        engine = self._worker.engine
        if engine is None or self._worker.ended:
            raise self._worker.refusal()
        return engine

    @property
    def is_alive(self) -> bool:
        return not self._worker.ended

    def add(self, requests: Sequence[Request]) -> None:
        self._send(_Add(requests))

    def abort(self, ids: Sequence[RequestId]) -> None:
        """Cancel requests. This takes no lock and never waits, so a finaliser may call it at any moment."""
        self._worker.inbox.put(_Abort(ids))

    def call[T](self, function: Callable[[Engine], T]) -> T:
        self._send(message := _Run(function, queue.SimpleQueue()))
        return _result(message.reply)

    def run_until(self, done: Callable[[], object] | None) -> None:
        """Run steps until `done()`, called on the loop's thread, is true; or one step if None. Raises if one fails."""
        self._send(message := _Wait(done, queue.SimpleQueue()))
        _result(message.reply)

    def run_freely(self, after_step: Callable[[], None], relay: "Relay | None") -> None:
        """Step whenever there are requests; a failed step then ends the loop. `relay` informs the other hosts."""
        worker = self._worker
        self.call(lambda engine: worker.run_freely(after_step, relay))

    def _send(self, message: _Command) -> None:
        self._worker.inbox.put(message)
        if self._worker.ended:  # Otherwise the worker will find the message, at the latest as it ends.
            raise self._worker.refusal()


def _stop(worker: "_Worker", thread: threading.Thread, timeout: float | None) -> None:
    worker.inbox.put(None)
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(timeout)


def _result(reply: Reply) -> Any:
    value, error = reply.get()
    try:
        if error is not None:
            raise error
        return value
    finally:
        del error  # Break the cycle of error, traceback and frame, which would keep the callers' frames alive.


class _Worker:
    """The body of the loop's thread. `ended` is None while it runs, and then the reason why it stopped."""

    def __init__(self) -> None:
        self.inbox = queue.SimpleQueue[_Command]()
        self.engine: Engine | None = None
        self.ended: str | None = None
        self._waits: list[_Wait] = []
        self._after_step: Callable[[], None] | None = None
        self._relay: Relay | None = None
        self._has_new_requests = False

    def refusal(self) -> MoEJaxError:
        return MoEJaxError(f"This engine cannot be used: {self.ended}. Make a new one.")

    def run_freely(self, after_step: Callable[[], None], relay: "Relay | None") -> None:
        self._after_step, self._relay = after_step, relay

    def run(self, makers: list[Callable[[], Engine]], started: Reply, default_device: jax.Device | str | None) -> None:
        """Build the engine and serve. The factory is popped from `makers`, or the thread would keep the model."""
        with jax.default_device(default_device):
            try:
                self.engine = engine = makers.pop()()
            except BaseException as error:
                self.ended = "it did not start"
                started.put((None, error))
                return
            started.put((None, None))
            try:
                self._serve(engine)
                self.ended = "it was closed"
            except BaseException as error:
                logger.error("The engine has failed.", exc_info=error)
                self.ended = f"it failed with {type(error).__name__}: {error}"
            self._shut_down(engine)

    def _serve(self, engine: Engine) -> None:
        while True:
            was_idle = not self._should_step(engine)
            while not self._should_step(engine) or not self.inbox.empty():
                if (message := self.inbox.get()) is None:
                    return
                self._handle(engine, message)
                self._answer(engine, stepped=False)
            if self._relay:
                self._relay.step()
            try:
                self._check_weights(engine, was_idle=was_idle)
                engine.step()
            except BaseException as error:
                self._recover(engine, error)
            self._answer(engine, stepped=True)

    def _check_weights(self, engine: Engine, *, was_idle: bool) -> None:
        """Look for changed weights, if there are new requests or a caller is running single steps."""
        has_new_requests, self._has_new_requests = self._has_new_requests, False
        if has_new_requests or any(wait.done is None for wait in self._waits):
            # A model cannot gain a module while steps run, so a busy loop is spared the slower check.
            engine.notice_weights(thorough=was_idle and has_new_requests)

    def _should_step(self, engine: Engine) -> bool:
        return bool(engine.scheduler.requests and (self._waits or self._after_step))

    def _handle(self, engine: Engine, message: _Command) -> None:
        match message:
            case _Add(requests):
                self._has_new_requests = True
                engine.add(requests)
                if self._relay:
                    self._relay.add(requests)
            case _Abort(ids):
                ids = [id for id in ids if id in engine.scheduler.requests]
                engine.abort(ids)
                if self._relay and ids:
                    self._relay.abort(ids)
            case _Run(function, reply):
                try:
                    reply.put((function(engine), None))
                except Exception as error:
                    reply.put((None, error))
            case _Wait():
                self._waits.append(message)

    def _recover(self, engine: Engine, error: BaseException) -> None:
        """Recover from a failed step by restarting the engine. Requests keep their tokens."""
        if engine.runner.weights.are_consumed:
            if self._relay is None and engine.notice_weights(thorough=True):
                return  # A training step has replaced them.
            error = MoEJaxError(
                "The model's weights were consumed while a step needed them. To train while requests run, train "
                "another model, and call update_weights."
            )
        if self._after_step:
            raise error
        engine.restart()  # The step may have consumed the cache.
        for wait in self._waits:
            wait.reply.put((None, error))
        self._waits = []

    def _answer(self, engine: Engine, *, stepped: bool) -> None:
        waits, self._waits = self._waits, []
        for wait in waits:
            if not engine.scheduler.requests or (wait.done() if wait.done else stepped):
                wait.reply.put((None, None))
            else:
                self._waits.append(wait)
        if self._after_step:
            self._after_step()

    def _shut_down(self, engine: Engine) -> None:
        unanswered = list[_Command](self._waits)
        while not self.inbox.empty():
            unanswered.append(self.inbox.get())
        try:
            for message in unanswered:
                if isinstance(message, _Add):
                    engine.add(message.requests)  # So that `close` posts them an error too.
            engine.close(f"the engine has stopped, since {self.ended}")
            if self._relay:
                self._relay.stop()
        finally:
            self.engine = None
            for message in unanswered:
                if isinstance(message, _Run | _Wait):
                    message.reply.put((None, self.refusal()))
            if self._after_step:
                self._after_step()


class Relay:
    """Sends the first host's added and aborted requests to the others before each step. Every host must make one."""

    def __init__(self) -> None:
        self._channel, self._events = Channel(), list[Any]()

    def add(self, requests: Sequence[Request]) -> None:
        prompts = {request.number: request.prompt for request in requests}
        for number, prompt in prompts.items():
            params = prompt.params.model_dump(mode="json", exclude_unset=True)
            images = [(start, image.as_json()) for start, image in prompt.images]
            reply = prompt.reply if prompt.params.stop else None  # Needed only to tell where stop strings count.
            self._events.append(["add", number, prompt.ids, params, prompt.max_length, images, reply and list(reply)])

    def abort(self, ids: Sequence[RequestId]) -> None:
        self._events.append(["abort", ids])

    def step(self) -> None:
        events, self._events = self._events, []
        self._channel.send(events)

    def stop(self) -> None:
        self._channel.send(None)

    def follow(self, maker: RequestMaker) -> Iterator[tuple[list[Request], list[RequestId]] | None]:
        """On the other hosts, yield (requests to add, ids to abort) in order, and None when a step is due."""
        while (events := self._channel.receive()) is not None:
            for event in events:
                match event:
                    case ["add", number, ids, params, max_length, images, reply]:
                        placed = tuple((start, Image.from_json(image)) for start, image in images)
                        form = reply and ReplyForm(*reply)
                        prompt = Prompt(None, ids, SamplingParams(**params), max_length, form, placed)
                        yield maker.samples(prompt, number, _Unread()), []
                    case ["abort", ids]:
                        yield [], [(number, sample) for number, sample in ids]
            yield None


class _Unread(Mailbox):
    """A mailbox that drops its updates, since only the first host reports results."""

    def post(self, update: Update) -> None:
        pass

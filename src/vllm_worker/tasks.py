"""How work runs beside other work. Every task has an owner that hears of its error, and ruff bans any other kind."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar

from vllm_worker.logs import log_bug

T = TypeVar("T")


class Tasks:
    """Owns the tasks that outlive the call that began them."""

    def __init__(self, on_error: Callable[[BaseException], None] = log_bug) -> None:
        self._on_error = on_error
        self._running: list[asyncio.Task[Any]] = []

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.create_task(work)
        self._running.append(task)
        task.add_done_callback(self._on_done)
        return task

    async def cancel_all(self, timeout_s: float) -> None:
        """Gives them this long to clean up."""
        for task in self._running:
            task.cancel()
        if self._running:
            await asyncio.wait(self._running, timeout=timeout_s)

    def _on_done(self, task: "asyncio.Task[Any]") -> None:
        self._running.remove(task)
        if task.cancelled():
            return
        error = task.exception()
        if error:
            self._on_error(error)


async def first_of(*waits: Awaitable[T]) -> T:
    """Returns the result of whichever ends first, or raises its error. The others are cancelled."""
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        results = [task.result() for task in tasks if task.done()]
        return results[0]
    finally:
        for task in tasks:
            task.cancel()


async def with_helper(work: Awaitable[T], helper: Callable[[], Awaitable[object]]) -> T:
    """Runs the helper for no longer than the work. An error in either ends both."""

    async def help_and_stay() -> NoReturn:
        await helper()
        await asyncio.Future()
        raise AssertionError

    return await first_of(work, help_and_stay())


async def is_set_within(event: asyncio.Event, timeout_s: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    return event.is_set()


def in_own_thread(call: Callable[[], T]) -> "asyncio.Future[T]":
    """For a call that may never return, as on a volume that hangs. In a pool, it would hold up others for good."""
    executor = ThreadPoolExecutor(1)
    result = asyncio.get_running_loop().run_in_executor(executor, call)
    executor.shutdown(wait=False)
    return result


@contextlib.contextmanager
def cleaning_up() -> Iterator[None]:
    """Wraps one step of a clean-up. Its error is logged, and the next step still runs."""
    try:
        yield
    except Exception as error:
        log_bug(error)

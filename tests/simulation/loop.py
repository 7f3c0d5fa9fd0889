"""An event loop with a virtual clock and sockets in memory, on which each host has the worker's own clock.

async-solipsism lacks only Unix sockets, threads and pauses.
"""

import asyncio
import contextvars

import async_solipsism

from vllm_worker.clock import Clock, RunningTime

current_host = contextvars.ContextVar("host", default=None)
_run_handle = asyncio.Handle._run


def run_unless_paused(handle):
    """Takes the place of Handle._run. Bytes still arrive in a paused host's sockets."""
    host = handle._context.get(current_host)
    if host and host.is_paused and not isinstance(getattr(handle._callback, "__self__", None), asyncio.BaseTransport):
        host.frozen.append(handle)
    else:
        _run_handle(handle)


class Loop(RunningTime, async_solipsism.EventLoop):
    def __init__(self):
        self._clock_outside = Clock()
        super().__init__()
        self.listeners = {}  # by the path of a Unix socket, what makes the server's protocol or raises
        self._thread_s = 0
        select = self._selector.select
        self._selector.select = lambda timeout_s: [] if self._ready else select(timeout_s)  # it is the slowest part

    @property
    def clock(self):
        host = current_host.get()
        return host.clock if host else self._clock_outside

    def real_time(self):
        return async_solipsism.EventLoop.time(self)

    def set_alarm(self, delay_s, callback, context):
        return asyncio.BaseEventLoop.call_at(self, self.real_time() + round(delay_s, 6), callback, context=context)

    def thaw(self, handles):
        self._ready.extend(handles)

    async def create_unix_connection(self, protocol_factory, path=None, **options):
        if path not in self.listeners:
            raise ConnectionRefusedError(111, "Connection refused")
        server = self.listeners[path]()
        theirs, ours = async_solipsism.socketpair()
        self._make_socket_transport(theirs, server)
        return await self.create_connection(protocol_factory, sock=ours)

    def run_in_executor(self, executor, call, *arguments):
        """The call runs at once. Its result comes after the time that it has `spend`."""
        future = self.create_future()
        self._thread_s = 0
        try:
            outcome = (future.set_result, call(*arguments))
        except Exception as error:
            outcome = (future.set_exception, error)
        self.call_later(self._thread_s, lambda: future.done() or outcome[0](outcome[1]))
        return future

    def spend(self, seconds):
        self._thread_s += seconds

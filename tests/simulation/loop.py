"""An event loop with a virtual clock and sockets in memory. async-solipsism lacks only Unix sockets and threads."""

import async_solipsism


class Loop(async_solipsism.EventLoop):
    def __init__(self):
        super().__init__()
        self.listeners = {}  # by the path of a Unix socket, what makes the server's protocol or raises
        self._thread_s = 0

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

"""A TCP proxy on loopback that makes the server behind it as slow as an object store.

It takes the server's port, and prints its own. Each line of its input is a new delay in
milliseconds, and is answered with the bytes that the server has sent so far.
"""

import asyncio
import sys
import time
from contextlib import suppress

HOST = "127.0.0.1"
BYTES_PER_SECOND = 85e6


class Link:
    def __init__(self, port: int) -> None:
        self.port, self.delay, self.sent = port, 0.0, 0

    async def upstream(self, client: asyncio.StreamReader, server: asyncio.StreamWriter) -> None:
        """Delays each request, without making the next wait for it."""

        def forward(data: bytes) -> None:
            if not server.is_closing():
                server.write(data)

        loop, due = asyncio.get_running_loop(), 0.0
        while data := await client.read(1 << 20):
            due = max(loop.time() + self.delay, due + 1e-6)
            loop.call_at(due, forward, data)

    async def downstream(self, server: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        due = 0.0
        while data := await server.read(256 << 10):
            due = max(due, time.monotonic() - 0.002) + len(data) / BYTES_PER_SECOND
            await asyncio.sleep(due - time.monotonic() if self.delay else 0)
            client.write(data)
            await client.drain()
            self.sent += len(data)

    async def connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            answers, server = await asyncio.open_connection(HOST, self.port, limit=1 << 20)
            both = self.upstream(reader, server), self.downstream(answers, writer)
            tasks = [asyncio.create_task(direction) for direction in both]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            server.close()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        writer.close()

    async def serve(self) -> None:
        listener = await asyncio.start_server(self.connect, HOST, 0, backlog=256)
        print(listener.sockets[0].getsockname()[1], flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            self.delay = float(line) / 1e3
            print(self.sent, flush=True)


if __name__ == "__main__":
    asyncio.run(Link(int(sys.argv[1])).serve())

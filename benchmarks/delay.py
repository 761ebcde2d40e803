"""Two ways to make a link long without netem, which some kernels lack. `hosts.py` runs each as a process of its own."""

import asyncio
import collections
import contextlib
import os
import select
import socket
import sys
import time

_READ_BYTES = 1 << 17  # More than the largest packet.


def delay_packets(seconds, *taps):
    """Carry packets from the first of each consecutive pair of tap descriptors to the second, `seconds` late."""
    with contextlib.suppress(PermissionError):  # Without priority, the delay grows while the cores are busy.
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    other_end = dict(zip(taps[::2], taps[1::2], strict=True))
    in_flight = collections.deque()
    while True:
        # Only select() takes a timeout finer than a millisecond.
        timeout = max(in_flight[0][0] - time.monotonic(), 0) if in_flight else None
        for tap in select.select(other_end, [], [], timeout)[0]:
            in_flight.append((time.monotonic() + seconds, other_end[tap], os.read(tap, _READ_BYTES)))
        while in_flight and in_flight[0][0] <= time.monotonic():
            os.write(*in_flight.popleft()[1:])


async def relay(seconds, listener, port):
    """Pass each connection to the descriptor `listener` on to `port` of the same host, `seconds` late each way."""

    async def carry(reader, writer):
        in_flight = asyncio.Queue(1024)

        async def receive():
            with contextlib.suppress(ConnectionError):
                while data := await reader.read(_READ_BYTES):
                    await in_flight.put((time.monotonic() + seconds, data))
            await in_flight.put(None)

        receiving = asyncio.create_task(receive())
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while sent := await in_flight.get():
                await asyncio.sleep(sent[0] - time.monotonic())
                writer.write(sent[1])
                await writer.drain()
        receiving.cancel()

    async def connect(reader, writer):
        await asyncio.sleep(2 * seconds)  # TCP's handshake takes a round trip.
        server_reader, server_writer = await asyncio.open_connection(writer.get_extra_info("sockname")[0], port)
        await asyncio.gather(carry(reader, server_writer), carry(server_reader, writer))

    await (await asyncio.start_server(connect, sock=socket.socket(fileno=listener))).serve_forever()


if __name__ == "__main__":
    kind, seconds, *numbers = sys.argv[1:]
    arguments = float(seconds), *map(int, numbers)
    if kind == "relay":
        asyncio.run(relay(*arguments))
    else:
        delay_packets(*arguments)

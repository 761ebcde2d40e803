"""Hosts on one machine: network namespaces, joined by limited links to a bridge in a namespace of its own.

The namespaces have no names and no way out. Only this process and its children hold them, and the children end with it,
so no namespace or process outlives a run, however it ends.
"""

import contextlib
import ctypes
import fcntl
import os
import socket
import statistics
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

_LIBC = ctypes.CDLL(None, use_errno=True)
_CLONE_NEWNET = 0x40000000
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TAP_FLAGS = 0x0002 | 0x1000 | 0x4000  # IFF_TAP, IFF_NO_PI and IFF_VNET_HDR.
_TAP_OFFLOADS = 0x01 | 0x02  # TUN_F_CSUM and TUN_F_TSO4.
_PINGS, _PROBE_SECONDS = 21, 0.5


class Link(NamedTuple):
    megabits: int
    round_trip: float = 0.0  # Seconds.


def _call(function, *arguments):
    if function(*arguments):
        raise OSError(ctypes.get_errno(), f"{function.__name__}: {os.strerror(ctypes.get_errno())}")


def leave_network():
    """Move this thread, and whatever it starts from now on, to a new and empty network namespace."""
    _call(_LIBC.unshare, _CLONE_NEWNET)


def _open_namespace():
    return open("/proc/thread-self/ns/net", "rb")


class Host:
    """A new network namespace. It and the processes started in it last until the ExitStack `stack` closes."""

    def __init__(self, stack, address=None):
        self.stack, self.address = stack, address
        with _open_namespace() as before:
            leave_network()
            self.namespace = stack.enter_context(_open_namespace())
            _call(_LIBC.setns, before.fileno(), _CLONE_NEWNET)
        self.run("ip link set lo up")

    @contextlib.contextmanager
    def entered(self):
        """Sockets, threads and processes that are made inside this block belong to the host for good."""
        with _open_namespace() as before:
            _call(_LIBC.setns, self.namespace.fileno(), _CLONE_NEWNET)
            try:
                yield
            finally:
                _call(_LIBC.setns, before.fileno(), _CLONE_NEWNET)

    def run(self, *commands):
        with self.entered():
            for command in commands:
                subprocess.run(command.split(), check=True)

    def start(self, module, *arguments, **keywords):
        """Start ``python -m module``, with the same import path as this process."""
        command = ["setpriv", "--pdeathsig", "KILL", sys.executable, "-m", module, *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | keywords.pop("env", {})
        with self.entered():
            process = subprocess.Popen(command, env=environment, start_new_session=True, **keywords)
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        return psutil.Process(process.pid)

    def add_veth(self, device, other, other_device, megabits):
        path = f"/proc/{os.getpid()}/fd/{other.namespace.fileno()}"
        self.run(f"ip link add name {device} type veth peer name {other_device} netns {path}")
        burst = max(128, megabits // 20)  # In kB. With 128, a link of 10 Gbit/s carries only 7.
        for host, end in (self, device), (other, other_device):
            host.run(f"tc qdisc add dev {end} root tbf rate {megabits}mbit burst {burst}kb latency 100ms")
            host.run(f"ip link set {end} up")

    def add_tap(self, device):
        """Return the descriptor of a new tap device. Its packets stay 64 kB long, so few cross user space."""
        with self.entered():
            tap = os.open("/dev/net/tun", os.O_RDWR)
        self.stack.callback(os.close, tap)
        fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", device.encode(), _TAP_FLAGS))
        fcntl.ioctl(tap, _TUNSETOFFLOAD, _TAP_OFFLOADS)
        self.run(f"ip link set {device} up")
        return tap

    def redirect(self, device, direction, target):
        """Send all of a device's "ingress" or "egress" packets out of `target` instead."""
        rule = f"u32 match u32 0 0 action mirred egress redirect dev {target}"
        self.run(f"tc qdisc add dev {device} clsact", f"tc filter add dev {device} {direction} {rule}")

    def listen(self):
        with self.entered():
            return self.stack.enter_context(socket.create_server((self.address, 0)))

    def counters(self):
        """Each device's counts of bytes. Call it from the main thread, whose namespace psutil reads."""
        with self.entered():
            return psutil.net_io_counters(pernic=True, nowrap=False)


class Network:
    """A scheduler's host and `n_workers` more, each on `link`. `distant` is the link of a further host, the laptop.

    The laptop is joined to the scheduler's host alone, and has no route to the workers.
    """

    def __init__(self, stack, n_workers, link, distant=None):
        self.link, self.distant, self.switch = link, distant, Host(stack)
        self.switch.run("ip link add name bridge0 type bridge", "ip link set bridge0 up")
        hosts, taps = [Host(stack, f"10.77.0.{number + 1}") for number in range(n_workers + 1)], []
        self.scheduler, *self.workers = hosts
        for number, host in enumerate(hosts):
            port = bridged = f"port{number}"
            host.add_veth("eth0", self.switch, port, link.megabits)
            if link.round_trip:  # Only packets that enter the bridge go by the delay line, so each does so once.
                entry, bridged = f"early{number}", f"late{number}"
                taps += [self.switch.add_tap(entry), self.switch.add_tap(bridged)]
                self.switch.redirect(port, "ingress", entry)
                self.switch.redirect(bridged, "egress", port)
            self.switch.run(f"ip link set {bridged} master bridge0")
            # Dask finds a host's own address from its default route.
            host.run(f"ip address add {host.address}/24 dev eth0", "ip route add default dev eth0")
        self.delay_line = None
        if taps:
            self.delay_line = self.switch.start(
                "benchmarks.delay", "packets", link.round_trip / 2, *taps, pass_fds=taps
            )
        if distant:
            self.laptop = Host(stack, "10.77.1.1")
            self.laptop.add_veth("eth0", self.scheduler, "laptop", distant.megabits)
            self.laptop.run(f"ip address add {self.laptop.address} peer {self.scheduler.address} dev eth0")
            self.scheduler.run(f"ip route add {self.laptop.address} dev laptop")

    def relay(self, port):
        """Return a port of the scheduler's host that leads to `port`, with the laptop's delay."""
        listener = self.scheduler.listen()
        arguments = "relay", self.distant.round_trip / 2, listener.fileno(), port
        self.scheduler.start("benchmarks.delay", *arguments, pass_fds=[listener.fileno()])
        return listener.getsockname()[1]

    def bytes_sent(self, client_host):
        """The bytes so far on the whole network, each counted once, and those both ways on one host's link."""
        in_all = sum(count.bytes_recv for name, count in self.switch.counters().items() if name.startswith("port"))
        own = client_host.counters()["eth0"]
        own_bytes = own.bytes_sent + own.bytes_recv
        return in_all + (0 if client_host is self.scheduler else own_bytes), own_bytes

    def describe(self):
        """Measure the links, and say what they carry."""
        listener = self.workers[0].listen()
        text = f"between hosts {self._probe(self.scheduler, listener, listener.getsockname(), self.link)}"
        if self.distant:
            listener = self.scheduler.listen()
            address = self.scheduler.address, self.relay(listener.getsockname()[1])
            text += f"; from the distant client {self._probe(self.laptop, listener, address, self.distant)}"
        return text

    def _probe(self, host, listener, address, link):
        size = int(link.megabits * 1e6 / 8 * _PROBE_SECONDS)

        def answer():
            with listener.accept()[0] as connection:
                for _ in range(_PINGS):
                    connection.sendall(connection.recv(1))
                left, buffer = size, bytearray(1 << 20)
                while left and (received := connection.recv_into(buffer)):
                    left -= received
                connection.sendall(b"!")

        def exchange(message):
            start = time.perf_counter()
            connection.sendall(message)
            connection.recv(1)
            return time.perf_counter() - start

        def delay_line_seconds():
            return sum(self.delay_line.cpu_times()[:2]) if self.delay_line else 0

        listener.settimeout(30)
        with host.entered(), ThreadPoolExecutor(1) as pool, socket.create_connection(address, 30) as connection:
            pool.submit(answer)
            round_trip = statistics.median(exchange(b"?") for _ in range(_PINGS))
            before = delay_line_seconds()
            seconds = exchange(bytes(size)) - round_trip
            cores = (delay_line_seconds() - before) / seconds
        cost = f", at which the delay takes {cores:.0%} of a core" if self.delay_line else ""
        return f"a round trip of {round_trip * 1e3:.2f} ms and {size * 8 / seconds / 1e6:,.0f} Mbit/s{cost}"

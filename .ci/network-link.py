#!/usr/bin/env python3
"""Runs a command beside a slow link. It needs a network namespace of its own.

What is sent to FAR comes back a tenth of a second later, as if FAR had sent it. So a client that
connects to FAR reaches a server on this host. A connection that says "vanish" gets no further packet.
"""

import collections
import fcntl
import os
import select
import struct
import subprocess
import sys
import time

NEAR, FAR, DELAY = "192.0.2.1", "192.0.2.2", 0.1
TUNSETIFF, IFF_TUN, IFF_NO_PI, IPV4_WITHOUT_OPTIONS = 0x400454CA, 0x1, 0x1000, 0x45

link = os.open("/dev/net/tun", os.O_RDWR)
fcntl.ioctl(link, TUNSETIFF, struct.pack("16sH22x", b"slow", IFF_TUN | IFF_NO_PI))
for step in ("link set lo up", f"address add {NEAR} peer {FAR} dev slow", "link set slow up"):
    subprocess.run(["ip", *step.split()], check=True)

command = subprocess.Popen(sys.argv[1:], env={**os.environ, "FAR": FAR})
crossing: collections.deque[tuple[float, bytes]] = collections.deque()
vanished: set[frozenset[bytes]] = set()
while command.poll() is None:
    if select.select([link], [], [], 0.005)[0] and (packet := os.read(link, 65536))[0] == IPV4_WITHOUT_OPTIONS:
        ports = frozenset((packet[20:22], packet[22:24]))
        if b"vanish" in packet:
            vanished.add(ports)
        if ports not in vanished:
            # The checksums are sums, so swapping the two addresses leaves them right.
            crossing.append((time.monotonic() + DELAY, packet[:12] + packet[16:20] + packet[12:16] + packet[20:]))
    while crossing and crossing[0][0] <= time.monotonic():
        os.write(link, crossing.popleft()[1])
sys.exit(command.returncode)

"""Writes every frame of this network namespace to standard output, until it is killed."""

import socket
import sys

ETH_P_ALL = 3
SO_RCVBUFFORCE = 33

wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ETH_P_ALL))
wire.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 64 << 20)
print("listening", flush=True)
while True:
    sys.stdout.buffer.write(wire.recv(1 << 17))
    sys.stdout.buffer.flush()

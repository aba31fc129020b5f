"""A customer's proxy that ends TLS, and shows a genuine VM's evidence.

Usage: impostor.py replay|relay PORT UPSTREAM-HOST KEY-AND-CERTIFICATE. It serves one client, and prints what that
sent after the evidence.
"""

import os
import socket
import ssl
import sys

PROTOCOL = "tcx-evidence/1"


def evidence(host, nonce):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols([PROTOCOL])
    with (
        context.wrap_socket(socket.create_connection((host, 443))) as vm,
        vm.makefile("rb") as answer,
    ):
        vm.sendall(nonce)
        length = answer.read(4)
        return length + answer.read(int.from_bytes(length))


def main(mode, port, host, certificate):
    recorded = evidence(host, os.urandom(32))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    context.set_alpn_protocols([PROTOCOL])
    with socket.create_server(("127.0.0.1", int(port))) as listener:
        print("listening", flush=True)
        with context.wrap_socket(listener.accept()[0], server_side=True) as client:
            nonce = client.recv(32)
            client.sendall(recorded if mode == "replay" else evidence(host, nonce))
            print("received", client.recv(4096))


main(*sys.argv[1:])

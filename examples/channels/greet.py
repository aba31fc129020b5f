"""Channels on the bare socket.

`greet.py listen NAME [PEER...]` answers each caller.
`greet.py dial NAME TEXT` calls, and prints the answer.
"""

import json
import os
import socket
import sys
from typing import Any

SOCKET: str = os.environ.get("TCX_CHANNELS", "/run/tcx/channels.sock")


def request(**fields: object) -> socket.socket:
    agent = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    agent.connect(SOCKET)
    agent.send(json.dumps({"version": 1, **fields}).encode())
    return agent


def receive(agent: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """One answer, and the descriptor of its channel if it has one."""
    data, descriptors, _, _ = socket.recv_fds(agent, 256 * 1024, 1)
    answer: dict[str, Any] = json.loads(data)
    if "error" in answer:
        sys.exit("greet: {message} [{code}]".format(**answer["error"]))
    return answer, descriptors


def listen(name: str, allow: list[str]) -> None:
    agent = request(op="listen", name=name, allow=allow)
    receive(agent)
    print("listening as", name, flush=True)
    while True:
        answer, [descriptor] = receive(agent)
        with socket.socket(fileno=descriptor) as channel:
            try:
                text = channel.makefile().read()
                owner = answer["peer"]["owner"]
                channel.sendall(f"Python heard {text} from {owner}".encode())
            except OSError as error:
                print("greet:", answer["peer"]["id"], error, file=sys.stderr)


def dial(name: str, text: str) -> None:
    answer, [descriptor] = receive(request(op="dial", name=name))
    with socket.socket(fileno=descriptor) as channel:
        channel.sendall(text.encode())
        channel.shutdown(socket.SHUT_WR)
        print(f"{channel.makefile().read()}, says {answer['peer']['id']}")


match sys.argv[1:]:
    case ["listen", name, *allow]:
        listen(name, allow)
    case ["dial", name, text]:
        dial(name, text)
    case _:
        sys.exit(__doc__)

"""Channels, wrapped ports and the proxy."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import rig
import servers
import vms
from figures import Figure, first, interleave, ratio, worst

IPERF_PORT = 5201


def channel() -> Figure:
    server, client = (
        vms.container("--channels", "--name", "server"),
        vms.container("--channels"),
    )
    server.serve("tcx-load listen server 443", 443)
    sides = {
        "channels/s": lambda: float(client.shell("tcx-load channel server")),
        "rustls, connections/s": lambda: float(
            client.shell(f"tcx-load tls {server.address}:443")
        ),
    }
    return ratio(interleave(5, sides), at_least=0.8)


def proxy() -> Figure:
    """The slower of the two directions. The baseline has a socat at each end of the same vsock."""
    ours, server = (
        vms.container("--proxy-out", str(IPERF_PORT)),
        f"127.0.0.1:{IPERF_PORT}",
    )
    backend = [
        "vhost-device-vsock",
        "--guest-cid",
        "3",
        "--socket",
        "vhost",
        "--uds-path",
        "guest",
    ]
    device = f"-chardev socket,id=v,path=vhost -device vhost-user-vsock-pci,chardev=v,{vms.VIRTIO}"

    def iperf(machine: vms.Machine, options: str) -> float:
        output = machine.shell(f"sleep 0.3; iperf3 -c 127.0.0.1 -t 2 -f K {options}")
        return float(rig.find(r"([\d.]+) KBytes/sec +receiver", output)) * 1024 / 1e6

    with ExitStack() as stack:
        rig.detached(
            "--network", "host", "programs", "iperf3", "--server", "--bind", "127.0.0.1"
        )
        for command in (
            backend,
            ["socat", f"UNIX-LISTEN:guest_{IPERF_PORT},fork", f"TCP:{server}"],
            ["tcx-host", "proxy", ours.container, "--out", f"{IPERF_PORT}={server}"],
        ):
            stack.enter_context(vms.background(*command))
        rig.until("the vsock back end", Path("vhost").exists)
        plain = stack.enter_context(vms.plain_vm(*device.split()))
        plain.serve(
            f"socat TCP-LISTEN:{IPERF_PORT},fork VSOCK-CONNECT:2:{IPERF_PORT}",
            IPERF_PORT,
        )
        each = [
            interleave(
                3,
                {
                    f"tcx, MB/s {way}": partial(iperf, ours, options),
                    f"socat, MB/s {way}": partial(iperf, plain, options),
                },
            )
            for way, options in {"out": "", "in": "--reverse"}.items()
        ]
    return worst([ratio(samples, at_least=1.2) for samples in each])


def three_tiers() -> Figure:
    database = vms.container("--name", "db", "--wrap", "3306=cgi")
    cgi = vms.container("--name", "cgi", "--wrap", "9000=web", "--wrap-out", "3306=db")
    web = vms.container("--name", "web", "--wrap-out", "9000=cgi")
    database.serve("/bench/database", 3306)
    cgi.serve("fcgiwrap -f -c 2 -s tcp:0.0.0.0:9000", 9000)
    web.shell(
        f"sed 's/@cgi/{cgi.address}/; s/@database/{database.address}/' /bench/cgi.nginx >cgi.nginx"
    )
    web.serve("nginx -c /tmp/cgi.nginx", 80)
    url = f"http://{web.address}/"
    rig.until(
        "a first visit",
        lambda: rig.run("curl", "-sS", "--fail-with-body", url).startswith("visit "),
    )
    load = partial(servers.wrk, url, "-d5", "--timeout=5", connections=2)
    return first(interleave(3, {"requests/s": load}, warm_up=False), "requests/s")

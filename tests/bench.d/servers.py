"""Debian's programs in a container, against the same in a plain VM."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import rig
import vms
from figures import Figure, Samples, first, interleave, ratio, worst
from vms import Machine

SECONDS = 2
# Where a VM's code happens to lie decides how well QEMU finds it, for the whole of that VM's life.
BOOTS = 4
ROUNDS = 2


def compare(
    measures: dict[str, Callable[[Machine], float]],
    prepare: Callable[[Machine], None] | None = None,
) -> list[Samples]:
    """For each measure, by its unit, the samples of several pairs of VMs."""
    found: dict[str, Samples] = {unit: defaultdict(list) for unit in measures}
    for _ in range(BOOTS):
        with vms.plain_vm() as plain:
            ours = vms.container()
            if prepare:
                prepare(ours)
                prepare(plain)
            for unit, measure in measures.items():
                sides: dict[str, Callable[[], float]] = {
                    f"tcx, {unit}": partial(measure, ours),
                    f"plain VM, {unit}": partial(measure, plain),
                }
                for side, values in interleave(ROUNDS, sides).items():
                    found[unit][side] += values
        rig.remove_containers()
    return [dict(samples) for samples in found.values()]


def served(command: str, port: int, load: Callable[[str], float]) -> Figure:
    [samples] = compare(
        {"requests/s": lambda machine: load(machine.address)},
        lambda machine: machine.serve(command, port),
    )
    return ratio(samples, at_least=0.95)


def wrk(url: str, *options: str, connections: int = 16) -> float:
    output = rig.debian("wrk", "-t1", f"-c{connections}", f"-d{SECONDS}", *options, url)
    rate = float(rig.find(r"Requests/sec: +([\d.]+)", output))
    if "Non-2xx" in output or rate == 0:
        raise rig.Failure(output)
    return rate


def nginx() -> Figure:
    return served(
        "nginx -c /bench/static.nginx", 80, lambda address: wrk(f"http://{address}/")
    )


def apache() -> Figure:
    command = "apache2 -f /bench/apache.conf -DFOREGROUND"
    return served(command, 80, lambda address: wrk(f"http://{address}/index.html"))


def redis() -> Figure:
    def load(address: str) -> float:
        output = rig.debian(
            "redis-benchmark",
            "-h",
            address,
            "-c",
            "16",
            "-n",
            "10000",
            "-t",
            "set,get",
            "--csv",
        )
        return (
            sum(
                float(rig.find(rf'"{test}","([\d.]+)"', output))
                for test in ("SET", "GET")
            )
            / 2
        )

    return served("redis-server --save '' --protected-mode no", 6379, load)


def memcached() -> Figure:
    def load(address: str) -> float:
        output = rig.debian(
            "memcaslap", f"-s{address}:11211", "-T1", "-c16", f"-t{SECONDS}s"
        )
        return float(rig.find(r"Run time: .* TPS: ([1-9]\d*)", output))

    return served("memcached -u nobody -t 1", 11211, load)


def compute() -> Figure:
    """The slower of the two."""
    programs = {
        "bzip2": "head -c 2M /usr/bin/python3 | bzip2 >/dev/null",
        "CPython": "python3 /bench/compute.py",
    }

    def speed(script: str, machine: Machine) -> float:
        return 1 / machine.seconds(script)

    each = compare(
        {f"{name}/s": partial(speed, script) for name, script in programs.items()}
    )
    return worst([ratio(samples, at_least=0.98) for samples in each])


def syscall_ns() -> Figure:
    def latency(machine: Machine) -> float:
        return 1e9 / float(machine.shell("tcx-load syscall"))

    with vms.plain_vm() as plain:
        ours = vms.container()
        sides = {
            "tcx, ns": lambda: latency(ours),
            "plain VM, ns": lambda: latency(plain),
        }
        return first(interleave(3, sides, warm_up=False), "ns")

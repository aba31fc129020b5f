"""The memory and the disk that a container costs its host."""

import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rig
from figures import Figure, first, interleave

LIMIT_MIB = 256
FLEET_MIB = 16 * 1024
# It shows that the limit is really there, and that nearly all of it can be used.
FILL = f"""test $(cat /sys/fs/cgroup/memory.max) = {LIMIT_MIB << 20} &&
    dd if=/dev/zero of=/dev/null bs={LIMIT_MIB - 8}M count=1 && echo filled && exec sleep 9999"""


def mib(path: str | Path, field: str) -> float:
    return int(rig.find(rf"(?m)^{field}:\s+(\d+) kB", Path(path).read_text())) / 1024


def processes() -> dict[int, float]:
    """The rig's, each with its memory. A shared page is divided among those who share it."""
    found = {}
    for directory in Path("/proc").glob("[0-9]*"):
        try:
            found[int(directory.name)] = mib(directory / "smaps_rollup", "Pss")
        except (OSError, rig.Failure):
            continue
    return found


def idle() -> tuple[str, ...]:
    return rig.granted(
        rig.sealed_image(5),
        "--logs",
        "host",
        "--",
        "sh",
        "-c",
        "sync; echo idle; exec sleep 9999",
    )


def logged(container: str, word: str) -> None:
    def has_ended() -> bool:
        return container not in rig.run("docker", "ps", "--quiet", "--no-trunc")

    rig.until(word, lambda: word in rig.run("docker", "logs", container) or has_ended())
    if has_ended():
        raise rig.Failure(f"the container ended before it was {word}")


def memory_mib() -> Figure:
    arguments = rig.granted(
        rig.sealed_image(5), "--logs", "host", "--", "sh", "-c", FILL
    )
    parts: dict[str, list[float]] = defaultdict(list)

    def measure() -> float:
        before = processes()
        container = rig.detached("--memory", f"{LIMIT_MIB}m", *arguments)
        logged(container, "filled")
        qemu = int(rig.shell(f"qemu_pid {container}"))
        helpers = sum(
            own for pid, own in processes().items() if pid not in {*before, qemu}
        )
        guest = int(rig.qemu_option("-m").removesuffix("M")) - LIMIT_MIB
        parts["guest, MiB"].append(guest)
        parts["shim and helpers, MiB"].append(helpers)
        parts["not counted: QEMU's own, MiB"].append(
            mib(f"/proc/{qemu}/status", "RssAnon")
        )
        rig.remove_containers()
        return guest + helpers

    return first(
        interleave(3, {"all, MiB": measure}, warm_up=False) | parts, "MiB", at_most=96
    )


def disk_mib() -> Figure:
    def used() -> float:
        total = rig.shell('du -sxck "$TCX_RIG_STATE" /run | tail -n 1')
        return int(total.split()[0]) / 1024

    def one_more() -> float:
        arguments, before = idle(), used()
        logged(rig.detached(*arguments), "idle")
        return used() - before

    return first(interleave(3, {"tcx, MiB": one_more}), "MiB", at_most=8)


def density() -> Figure:
    """Starts containers until the rig, with Docker, the services and the Root VM, has 16 GiB."""
    arguments, cores = idle(), os.cpu_count() or 1
    at_first, available = (
        sum(processes().values()),
        mib("/proc/meminfo", "MemAvailable"),
    )
    if available < FLEET_MIB + 1024:
        raise rig.Failure(
            f"it needs 17 GiB of free memory, and there are {available:.0f} MiB"
        )

    def used() -> float:
        return at_first + available - mib("/proc/meminfo", "MemAvailable")

    started: list[str] = []
    fitted, each = 0, 0.0
    with ThreadPoolExecutor(cores) as threads:
        while (now := used()) <= FLEET_MIB:
            fitted, each = len(started), (now - at_first) / max(len(started), 1)
            more = cores if now + cores * each <= FLEET_MIB else 1
            started += threads.map(lambda _: rig.detached(*arguments), range(more))
    if len(rig.run("docker", "ps", "--quiet").split()) != len(started):
        raise rig.Failure("some of the containers have ended")
    status = f"/proc/{rig.shell(f'qemu_pid {started[0]}').strip()}/status"
    samples = {
        "each, MiB": [each],
        "of which the guest's": [mib(status, "RssShmem")],
        "QEMU's own": [mib(status, "RssAnon")],
    }
    return Figure(fitted, "containers", (fitted, fitted), samples, at_least=100)

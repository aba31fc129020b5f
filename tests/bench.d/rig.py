"""What the benchmarks do to the rig: its commands, its images and its Host Service."""

import json
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

HERE = Path(__file__).resolve().parent
LIBRARIES = [
    "scripts/lib/common.sh",
    "tests/vm/lib/assert.sh",
    "tests/vm/lib/tcx.sh",
    "tests/vm/lib/faults.sh",
]


class Failure(Exception):
    pass


def run(*command: str | Path, stdin: str = "", status: int = 0) -> str:
    try:
        done = subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            text=True,
            check=False,
            timeout=900,
        )
    except subprocess.TimeoutExpired as expiry:
        raise Failure(expiry) from None
    if done.returncode != status:
        words = f"{done.stdout[-500:]}{done.stderr[-1500:]}"
        raise Failure(f"{command} ended with status {done.returncode}: {words}")
    return done.stdout


def shell(script: str) -> str:
    """With the functions that the VM tests have."""
    sources = "".join(f"source {HERE.parents[1] / library}\n" for library in LIBRARIES)
    return run("bash", "-c", sources + script)


@cache
def debian_root() -> str:
    """With a home that can be written."""
    shell('mount -t tmpfs tmpfs "$TCX_RIG_BENCH_ROOT/root"')
    return os.environ["TCX_RIG_BENCH_ROOT"]


def debian(*command: str, stdin: str = "") -> str:
    """A program of the benchmarks' Debian root, on the host."""
    return run("env", "HOME=/root", "chroot", debian_root(), *command, stdin=stdin)


def find(pattern: str, text: str) -> str:
    found = re.search(pattern, text)
    if not found:
        raise Failure(f"{pattern!r} is not in: {text[-1000:]}")
    return found[1]


def until(what: str, holds: Callable[[], object]) -> None:
    deadline, last = time.monotonic() + 120, ""
    while time.monotonic() < deadline:
        try:
            if holds():
                return
        except (Failure, OSError) as error:
            last = str(error)
        time.sleep(0.2)
    raise Failure(f"timed out waiting for {what}: {last}")


def qemu_option(name: str) -> str:
    """As the Host Service last gave it."""
    return find(rf" {name} (\S+)", Path("/run/rig-qemu-last").read_text())


def seal(name: str) -> str:
    """Seals Docker's image of this name, and gives the sealed one, pulled."""
    sealed = f"{os.environ['REGISTRY']}/{name}"
    run("tcx", "image", "seal", f"docker-daemon:{name}", sealed)
    run("docker", "pull", sealed)
    return sealed


@cache
def plain_image(megabytes: int) -> str:
    """Busybox, which has two of the megabytes, and a layer of random files."""
    name = f"plain-{megabytes}"
    fill = f"for n in $(seq {megabytes - 2}); do head -c 1000000 /dev/urandom >/file$n; done"
    run("docker", "build", "--tag", name, "-", stdin=f"FROM busybox\nRUN {fill}")
    return name


@cache
def sealed_image(megabytes: int) -> str:
    return seal(plain_image(megabytes))


@cache
def granted(image: str, *terms: str) -> tuple[str, ...]:
    """The arguments with which `docker run` runs the image under a grant of these terms."""
    grant = run("tcx", "grant", image, *terms).strip()
    return ("--runtime", "tcx", "--annotation", f"io.tcx.grant={grant}", image)


def detached(*arguments: str) -> str:
    return run("docker", "run", "--detach", *arguments).strip()


def remove_containers() -> None:
    """A few at a time, as each closes its disk, and Docker waits only so long for that."""
    shell("docker ps --all --quiet | xargs -r -n $(($(nproc) * 2)) docker rm --force")


def pool_is_full() -> bool:
    classes = json.loads(run("tcx-host", "pool", "--json"))["classes"]
    return all(each["ready"] == each["vms"] for each in classes)


@contextmanager
def pool() -> Iterator[None]:
    shell("configure_host '[[pool]]' 'vms = 1'")
    try:
        yield
    finally:
        shell("configure_host")

"""The baselines' VMs, and Debian's programs in a container or in a plain VM."""

import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import rig

# A container VM's, by default.
MEMORY = "512M"
VIRTIO = "disable-legacy=on"
# Its init writes 0x30 to QEMU's exit device.
EXITED = 0x30 * 2 + 1
# On Docker's bridge, and far from the addresses that Docker gives out. files/init has it too.
PLAIN_ADDRESS = "172.17.255.2"
SHELL_PORT = 2000


def qemu(kernel: Path, root: str, options: str) -> list[str]:
    """The Host Service's machine, processor and accelerator, with nothing confidential."""
    machine = rig.qemu_option("-machine").split(",confidential-guest-support")[0]
    accelerator = rig.qemu_option("-accel").split(",device")[0]
    fixed = f"""qemu-system-x86_64 -nodefaults -no-user-config -no-reboot -display none
        -machine {machine} -cpu {rig.qemu_option("-cpu")} -accel {accelerator} -m {MEMORY}
        -object memory-backend-memfd,id=ram,size={MEMORY},share=on
        -device isa-debug-exit,iobase=0xf4,iosize=4 -kernel {kernel}"""
    line = (
        f"root=/dev/vda ro init=/init no_timer_check rcupdate.rcu_expedited=1 {options}"
    )
    return [*fixed.split(), "-append", line, *disk(root, "readonly=on")]


def disk(file: str, options: str = "readonly=off") -> list[str]:
    return f"""-drive if=none,id={file},file={file},format=raw,{options}
        -device virtio-blk-pci,drive={file},{VIRTIO}""".split()


def guest_file(name: str) -> Path:
    return Path(os.environ["TCX_GUESTS"], os.environ["TCX_PLATFORM"], "agent", name)


@cache
def exiting_root() -> str:
    rig.shell(f"""mkdir -p exiting/{{dev,proc,run,sys}}
        gcc -static -Os -Wall -Werror -o exiting/init {rig.HERE}/exit.c
        mke2fs -q -t ext4 -d exiting exiting.img 16M""")
    return "exiting.img"


def boot_floor() -> None:
    rig.run(
        *qemu(guest_file("kernel"), exiting_root(), "rootfstype=ext4"), status=EXITED
    )


def boot_stock() -> None:
    boot = Path(os.environ["TCX_RIG_STOCK_ROOT"], "boot")
    command = qemu(next(boot.glob("vmlinuz-*")), exiting_root(), "quiet panic=-1")
    images = [
        "-bios",
        "/usr/share/ovmf/OVMF.fd",
        "-initrd",
        str(next(boot.glob("initrd.img-*"))),
    ]
    rig.run(*command, *images, status=EXITED)


@cache
def programs_archive() -> str:
    rig.shell(f"""mkdir -p more/usr/{{bin,lib}}
        cp -r {rig.HERE}/files more/bench
        cp {rig.HERE.parents[1]}/examples/pkcs11/* more/bench
        mv more/bench/init more/
        cp /usr/local/bin/tcx-load more/usr/bin
        cp /usr/local/bin/libtcx_pkcs11.so more/usr/lib
        chmod -R a+rX more
        tar -cf programs.tar --exclude './dev/*' -C "$TCX_RIG_BENCH_ROOT" . \
            -C "$PWD/more" bench init usr/bin/tcx-load usr/lib/libtcx_pkcs11.so""")
    return "programs.tar"


@cache
def programs_image() -> str:
    rig.run("docker", "import", programs_archive(), "programs")
    return rig.seal("programs")


@cache
def programs_disk() -> str:
    rig.run("mkfs.erofs", "--tar=f", "-b4096", "programs.img", programs_archive())
    return "programs.img"


@dataclass
class Machine:
    """Somewhere that runs files/serve."""

    address: str
    container: str = ""

    def shell(self, script: str) -> str:
        with socket.create_connection(
            (self.address, SHELL_PORT), timeout=5
        ) as connection:
            connection.settimeout(600)
            line = f'(set -eo pipefail; cd /tmp; {script}\n) </dev/null; echo "status $?"; exit\n'
            connection.sendall(line.encode())
            output, _, status = connection.makefile().read().rpartition("status ")
        if status.strip() != "0":
            raise rig.Failure(f"{script} ended with status {status}: {output[-1000:]}")
        return output

    def seconds(self, script: str) -> float:
        timed = self.shell(f"TIMEFORMAT='took %R'; time {{ {script}; }}")
        return float(rig.find(r"took ([\d.]+)", timed))

    def serve(self, command: str, port: int) -> None:
        self.shell(f"setsid {command} &>{port}.log &")
        listening = f"ss -Hltn sport = {port} | grep . || {{ cat {port}.log; false; }}"
        rig.until(command, lambda: self.shell(listening))

    def ready(self) -> "Machine":
        rig.until("a shell", lambda: self.shell("echo ready"))
        return self


def container(*terms: str) -> Machine:
    """Sealed and granted. It is removed when the benchmark ends."""
    name = rig.detached(*rig.granted(programs_image(), *terms, "--", "/bench/serve"))
    return Machine(rig.shell(f"address_of {name}").strip(), name).ready()


@contextmanager
def background(*command: str) -> Iterator[int]:
    """Gives its process id."""
    with Path(os.environ["TCX_RIG_STATE"], "log", "bench.log").open("a") as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    try:
        yield process.pid
    finally:
        process.terminate()
        process.wait()


@contextmanager
def plain_vm(*devices: str) -> Iterator[Machine]:
    """Our kernel on an unencrypted disk, with no agent and no bounce buffers."""
    command = qemu(guest_file("kernel"), programs_disk(), "rootfstype=erofs")
    network = f"""-netdev tap,id=net,ifname=plain0,script=no,downscript=no
        -device virtio-net-pci,netdev=net,romfile=,{VIRTIO}""".split()
    rig.shell(
        "ip tuntap add plain0 mode tap vnet_hdr; ip link set plain0 master docker0 up"
    )
    try:
        with background(*command, *network, *devices):
            yield Machine(PLAIN_ADDRESS).ready()
    finally:
        rig.shell("ip link delete plain0")

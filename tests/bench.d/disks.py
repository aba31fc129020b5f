"""Sealing, and the speed of the guest's disks."""

import json
from pathlib import Path

import rig
import vms
from figures import Figure, first, interleave, ratio, seconds

MIB = 32
MEGABYTES = (MIB << 20) / 1e6

# The weak key derivation costs only the opening, which is not measured.
CRYPTSETUP = """printf key >key
    cryptsetup luksFormat -q --cipher aes-xts-plain64 --key-size 512 --integrity hmac-sha256 \
        --sector-size 4096 --pbkdf pbkdf2 --pbkdf-force-iterations 1000 /dev/vdc key
    cryptsetup open --integrity-no-journal --key-file key /dev/vdc luks
    dd if=/dev/mapper/layer of=/dev/mapper/luks bs=1M conv=fsync"""


def layer_read() -> Figure:
    """Both are opened in one plain VM, as a container may have no device of its own."""
    tables = rig.shell(f"""mkdir -p layer; head -c {MIB}M /dev/urandom >layer/file
        mkfs.erofs --quiet -b4096 layer.erofs layer; truncate --size={MIB + 24}M luks.img
        tcx-load layer layer.erofs layer.img /dev/vdb""")
    with vms.plain_vm(*vms.disk("layer.img"), *vms.disk("luks.img")) as vm:
        vm.shell(f"export DM_DISABLE_UDEV=1\n{tables}\n{CRYPTSETUP}")

        def read(name: str) -> float:
            vm.shell(f"mkdir -p {name}; mount -r -t erofs /dev/mapper/{name} {name}")
            vm.shell("echo 3 >/proc/sys/vm/drop_caches")
            took = vm.seconds(f"dd if={name}/file of=/dev/null bs=1M")
            vm.shell(f"umount {name}")
            return MEGABYTES / took

        sides = {
            "tcx, MB/s": lambda: read("layer"),
            "cryptsetup, MB/s": lambda: read("luks"),
        }
        return ratio(interleave(7, sides), at_least=0.95)


def throughput(machine: vms.Machine, file: str) -> Figure:
    write = f"dd if=/dev/zero of={file} bs=1M count={MIB} conv=fsync"
    read = f"dd if={file} of=/dev/null bs=1M iflag=direct"
    sides = {
        "writing, MB/s": lambda: MEGABYTES / machine.seconds(write),
        "reading, MB/s": lambda: MEGABYTES / machine.seconds(read),
    }
    return first(interleave(3, sides, warm_up=False), "MB/s")


def writable_mb_s() -> Figure:
    return throughput(vms.container(), "/file")


def volume_mb_s() -> Figure:
    rig.run("tcx", "volume", "create", "bench", "--size", "256M")
    return throughput(vms.container("--volume", "bench:/data"), "/data/file")


def seal() -> Figure:
    rig.shell(
        f"docker save {rig.plain_image(1000)} >image.tar; mkdir image; tar -xf image.tar -C image"
    )
    layers = json.loads(Path("image/manifest.json").read_text())[0]["Layers"]

    def timed(script: str) -> float:
        rig.shell("rm -rf --one-file-system out; mkdir out; sync")
        return seconds(lambda: rig.run("bash", "-ec", script))

    twice = "openssl dgst -sha256 out/erofs; openssl dgst -sha256 out/erofs"
    tools = "\n".join(
        f"mkfs.erofs --tar=f -b4096 out/erofs image/{layer}; {twice}"
        for layer in layers
    )
    sides = {
        "tcx, s": lambda: timed(
            "TMPDIR=out tcx image seal docker-archive:image.tar oci:out/sealed"
        ),
        "mkfs.erofs and openssl, s": lambda: timed(tools),
    }
    samples = interleave(3, sides)
    rig.shell("rm -r --one-file-system out image image.tar")
    return ratio(samples, at_most=1)

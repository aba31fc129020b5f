"""Runs the benchmarks in the rig. docs/performance.md says what each measures."""

import argparse
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path

import disks
import fleet
import footprint
import keys
import links
import report
import rig
import servers
import starts
from figures import Figure

# In the order in which they run: those that need a quiet machine come before the fleets.
BENCHMARKS: dict[str, Callable[[], Figure]] = {
    "warm_start": starts.warm_start,
    "cold_start": starts.cold_start,
    "cold_vs_stock": starts.cold_vs_stock,
    "image_size": starts.image_size,
    "memory_mib": footprint.memory_mib,
    "disk_mib": footprint.disk_mib,
    "nginx": servers.nginx,
    "apache": servers.apache,
    "redis": servers.redis,
    "memcached": servers.memcached,
    "compute": servers.compute,
    "syscall_ns": servers.syscall_ns,
    "layer_read": disks.layer_read,
    "writable_mb_s": disks.writable_mb_s,
    "volume_mb_s": disks.volume_mb_s,
    "seal": disks.seal,
    "channel": links.channel,
    "proxy": links.proxy,
    "three_tiers": links.three_tiers,
    "key_service": keys.key_service,
    "nginx_pkcs11": keys.nginx_pkcs11,
    "attestations": keys.attestations,
    "fleet": fleet.fleet,
    "burst": starts.burst,
    "density": footprint.density,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="tests/bench")
    parser.add_argument("--check", action="store_true", help="only check the names")
    parser.add_argument("--out", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    wanted = " ".join(arguments.names).replace(",", " ").split() or list(BENCHMARKS)
    for name in set(wanted) - set(BENCHMARKS):
        parser.error(
            f"there is no benchmark {name}; choose from {' '.join(BENCHMARKS)}"
        )
    rounds = os.environ.get("BENCH_ROUNDS", "1")
    if not rounds.isdecimal() or int(rounds) == 0:
        parser.error(f"BENCH_ROUNDS is {rounds!r}; set it to a whole number above zero")
    if arguments.check:
        return 0

    os.chdir(tempfile.mkdtemp(dir=os.environ["TCX_RIG_STATE"]))
    rig.shell("await_root_vm host")
    figures: dict[str, Figure] = {}
    for name in filter(wanted.__contains__, BENCHMARKS):
        print(f"tcx: measuring {name}", file=sys.stderr, flush=True)
        try:
            figures[name] = BENCHMARKS[name]()
            print(
                f"tcx: {name} is {report.short(figures[name].value)}", file=sys.stderr
            )
        except (rig.Failure, OSError):
            traceback.print_exc()
        # A later failure must not cost the figures so far.
        report.save(figures, arguments.out)
        try:
            rig.remove_containers()
        except rig.Failure as failure:
            print(f"tcx: the next figures may suffer: {failure}", file=sys.stderr)
    report.show(figures, arguments.out)
    # A missed target is a result. A benchmark that gave no figure is a failure.
    if failed := set(wanted) - set(figures):
        print(f"tcx: these gave no figure: {' '.join(sorted(failed))}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

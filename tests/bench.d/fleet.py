"""One Deploy Service, and many hosts."""

import json
import subprocess
from pathlib import Path

import rig
import vms
from figures import Figure, first
from footprint import mib

HOSTS = 1000
ADDRESS = "127.0.0.1:7470"
# All the hosts are at one address here.
CONFIG = "calls_per_second = 100000\n"


def fleet() -> Figure:
    """The hosts and their Root VMs are one process, with a simulated chip for each."""
    Path("fleet.toml").write_text(CONFIG)
    deploy = ["tcx-deploy", "--config", "fleet.toml", "--state", "fleet"]
    rig.run(*deploy, "init", "--address", ADDRESS, "--allow-sim")
    measurement = "02" * 48
    values = [{"platform": "sim", "role": "root-vm", "measurement": measurement}]
    references = json.dumps({"version": 1, "values": values})
    rig.run(*deploy, "reference", "add", "-", stdin=references)
    token = rig.run(*deploy, "token", "host", "fleet", "--count", str(HOSTS)).strip()
    load = [
        "prlimit",
        "--nofile=4096",
        "tcx-load",
        "fleet",
        token,
        str(HOSTS),
        measurement,
        "fleet-hosts",
    ]

    with vms.background(*deploy, "serve", "--listen", ADDRESS) as service:
        rig.until("the service", lambda: rig.run("ss", "-Hltn", "src", ADDRESS))
        with subprocess.Popen(
            load, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as hosts:
            said = "".join(line for _, line in zip(range(4), hosts.stdout or []))
            rig.find("(connected)", said)
            memory = mib(f"/proc/{service}/status", "VmHWM")
    samples = {
        f"{stage}/s": [float(rig.find(rf"{stage} (\S+)", said))]
        for stage in ("renewals", "attestations", "enrolments")
    }
    return first(samples | {"the service's most memory, MiB": [memory]}, "renewals/s")

"""The key service, and the Root VM."""

import os
from collections.abc import Callable
from functools import partial

import rig
import servers
import vms
from figures import Figure, first, interleave


def key_service() -> Figure:
    rig.shell("head -c 32 /dev/urandom | tcx secret set aes")
    machine = vms.container("--key", "own", "--key", "aes=aes")
    machine.shell("head -c 1024 /dev/urandom >body")

    def rate(route: str) -> float:
        return float(machine.shell(f"tcx-load api {route} body"))

    routes = {
        "signatures": "keys/own/sign",
        "encryptions": "keys/aes/encrypt",
        "sealings": "seal",
    }
    sides: dict[str, Callable[[], float]] = {
        f"{name}/s": partial(rate, route) for name, route in routes.items()
    }
    return first(interleave(3, sides, warm_up=False), "signatures/s")


def nginx_pkcs11() -> Figure:
    rig.shell("""openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bench \
        -keyout key.pem -out certificate.pem
        tcx secret set key <key.pem; tcx secret set certificate <certificate.pem""")
    machine = vms.container(
        "--key", "tls=key", "--secret", "key", "--secret", "certificate=tls.crt"
    )
    # Each connection is to have a whole handshake.
    machine.shell("""sed 's/listen 443 ssl;/& ssl_session_tickets off;/' /bench/nginx.conf >443.conf
        sed 's/443/444/; s|"engine:.*"|/run/secrets/key|' 443.conf >444.conf""")
    machine.serve("env OPENSSL_CONF=/bench/engine.cnf nginx -c /tmp/443.conf", 443)
    machine.serve("nginx -c /tmp/444.conf", 444)

    def rate(port: int) -> float:
        return servers.wrk(
            f"https://{machine.address}:{port}/", "-HConnection: close", connections=4
        )

    sides = {
        "PKCS#11, handshakes/s": lambda: rate(443),
        "key in a file": lambda: rate(444),
    }
    return first(interleave(3, sides), "handshakes/s")


def attestations() -> Figure:
    if os.environ["TCX_PLATFORM"] != "sim":
        raise rig.Failure(
            "it makes its evidence with the simulator; set TCX_PLATFORM=sim"
        )
    domain = rig.find(
        r"serving domain ([0-9a-f]{64})",
        rig.shell('cat "$TCX_RIG_STATE/log/deploy.log"'),
    )
    command = [
        "tcx-load",
        "attest",
        os.environ["TCX_HOST_STATE"],
        str(vms.guest_file("firmware.fd")),
        domain,
    ]
    return first(
        interleave(3, {"attestations/s": lambda: float(rig.run(*command))}),
        "attestations/s",
    )

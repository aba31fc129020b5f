"""How long a container takes to start, run `true` and go."""

import json
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import rig
import vms
from figures import Figure, interleave, ratio, seconds

BURST = 16


def runc() -> float:
    image = rig.plain_image(5)
    return seconds(lambda: rig.run("docker", "run", "--rm", image, "true"))


def tcx(megabytes: int = 5) -> float:
    arguments = rig.granted(rig.sealed_image(megabytes), "--", "true")
    return seconds(lambda: rig.run("docker", "run", "--rm", *arguments))


def phases(count: int, warm: bool) -> dict[str, float]:
    """The median milliseconds of each phase of the latest starts, which must all be of that kind."""
    found = defaultdict(list)
    for start in json.loads(rig.run("tcx-host", "starts", "--json"))[-count:]:
        if start["warm"] != warm:
            raise rig.Failure(f"this start is of the wrong kind: {start}")
        for phase in start["phases"]:
            found[f"{phase['name']}_ms"].append(phase["ms"])
    return {name: median(values) for name, values in found.items()}


def warm_start() -> Figure:
    def at_rest() -> float:
        """Neither side should compete with a refill."""
        rig.until("a full pool", rig.pool_is_full)
        time.sleep(0.5)
        return 0

    with rig.pool():
        sides = {
            "tcx, s": lambda: at_rest() + tcx(),
            "runc, s": lambda: at_rest() + runc(),
        }
        figure = ratio(interleave(9, sides), at_most=2)
        figure.details = phases(len(figure.samples["tcx, s"]), warm=True)
    return figure


def cold_start() -> Figure:
    sides = {
        "tcx, s": tcx,
        "floor, s": lambda: seconds(vms.boot_floor),
        "runc, s": runc,
    }
    figure = ratio(interleave(7, sides), at_most=2)
    figure.details = phases(len(figure.samples["tcx, s"]), warm=False)
    return figure


def cold_vs_stock() -> Figure:
    vms.exiting_root()
    sides = {"tcx, s": tcx, "stock, s": lambda: seconds(vms.boot_stock)}
    return ratio(interleave(3, sides, warm_up=False), at_most=0.5)


def image_size() -> Figure:
    sides = {"1 GB, s": lambda: tcx(1000), "5 MB, s": tcx}
    return ratio(interleave(5, sides), at_most=1.15)


def burst() -> Figure:
    def at_once() -> None:
        with ThreadPoolExecutor(BURST) as threads:
            list(threads.map(lambda _: tcx(), range(BURST)))

    tcx()
    sides = {
        "at once, s": lambda: seconds(at_once),
        "in a row, s": lambda: sum(tcx() for _ in range(BURST)),
    }
    return ratio(interleave(3, sides, warm_up=False), at_most=0.7)

"""Compares critest's reports. Usage: compare.py RUNC.json TCX.json REFUSED"""

import json
import sys
from collections import Counter
from pathlib import Path


def cases(path):
    """Each case's state and failure, by name."""
    (suite,) = json.loads(Path(path).read_text())
    return {
        " ".join([*spec["ContainerHierarchyTexts"], spec["LeafNodeText"]]).removeprefix(
            "[k8s.io] "
        ): (
            spec["State"],
            " ".join(spec.get("Failure", {}).get("Message", "").split()),
        )
        for spec in suite["SpecReports"]
        if spec["LeafNodeType"] == "It"
    }


def refusals(path):
    """What the error of each listed case must say, by name."""
    lines = [
        line
        for line in Path(path).read_text().splitlines()
        if line and not line.startswith("#")
    ]
    return dict(line.split(" | ") for line in lines)


def main(runc_path, tcx_path, refused_path):
    runc, tcx, refused = cases(runc_path), cases(tcx_path), refusals(refused_path)
    faults = [
        f"{name}: is listed, and is no case" for name in refused if name not in runc
    ]
    expected = [name for name, (state, _) in runc.items() if state == "passed"]
    if not expected:
        faults.append("no case passed under runc")
    for name in expected:
        state, message = tcx.get(name, ("missing", ""))
        if name not in refused:
            if state != "passed":
                faults.append(f"{name}: {state}: {message[:600]}")
        elif state == "failed" and refused[name] in message:
            print(f"refused, as listed: {name}")
        else:
            faults.append(
                f"{name}: should be refused with '{refused[name]}', and {state}: {message[:600]}"
            )

    for name, (state, _) in runc.items():
        if state not in ("passed", "skipped"):
            print(f"failed under runc: {name}")
    for fault in faults:
        print(f"FAILED: {fault}")
    for handler, results in (("runc", runc), ("tcx-local", tcx)):
        count = Counter(state for state, _ in results.values())
        failed = len(results) - count["passed"] - count["skipped"]
        print(
            f"{handler}: {count['passed']} passed, {failed} failed, {count['skipped']} skipped"
        )
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

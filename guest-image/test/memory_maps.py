"""Writes TD HOBs for a TDX firmware: DIR/good-* as QEMU lays them out, and DIR/bad-*.

DIR/address says where the firmware looks for one.

Usage: memory_maps.py FIRMWARE DIR
"""

import struct
import sys
from pathlib import Path
from uuid import UUID

METADATA = UUID("e9eaf9f3-168e-44d5-a8eb-7f4d8738f6ae").bytes_le + b"TDVF"
TD_HOB, TEMP_MEM = 2, 3
ACCEPTED, MMIO, UNACCEPTED = 0, 1, 7
PAGE, MIB, GIB = 1 << 12, 1 << 20, 1 << 30


def sections(firmware):
    """Each section's address, size and type."""
    count = firmware.rindex(METADATA) + len(METADATA) + 8
    for index in range(struct.unpack_from("<I", firmware, count)[0]):
        yield struct.unpack_from("<8xQQI", firmware, count + 4 + 32 * index)


def hob(kind, body):
    return struct.pack("<HH4x", kind, 8 + len(body)) + body


def resource(kind, start, size, attributes=7):
    return hob(3, struct.pack("<16xIIQQ", kind, attributes, start, size))


layout = sorted(sections(Path(sys.argv[1]).read_bytes()))
head, top = [hob(1, struct.pack("<I44x", 9))], 0
for start, size, kind in layout:
    if kind in (TD_HOB, TEMP_MEM):
        if top < start:
            head.append(resource(UNACCEPTED, top, start - top))
        head.append(resource(ACCEPTED, start, size))
        top = start + size


def low(end=256 * MIB, kind=UNACCEPTED, start=top, attributes=7):
    return resource(kind, start, end - start, attributes)


high = resource(UNACCEPTED, 4 * GIB, 2 * GIB)
maps = {
    "good-256 MiB": [*head, low()],
    "good-the most low memory": [*head, low(2816 * MIB)],
    "good-memory above 4 GiB": [*head, low(2 * GIB), high],
    "bad-a GUID HOB": [*head, low(), hob(4, bytes(32))],
    "bad-MMIO over RAM": [*head, low(), resource(MMIO, 16 * MIB, MIB)],
    "bad-RAM listed twice": [*head, low(), low()],
    "bad-high RAM listed twice": [*head, low(), high, high],
    "bad-RAM said to be accepted already": [*head, low(kind=ACCEPTED)],
    "bad-the stack said to be unaccepted": [*head, low(start=top - PAGE)],
    "bad-a hole": [*head, low(start=top + PAGE)],
    "bad-a section left out": [*head[:2], *head[3:], low()],
    "bad-no RAM": head,
    "bad-RAM over the devices": [*head, low(3 * GIB + PAGE)],
    "bad-part of a page": [*head, low(256 * MIB + 1)],
    "bad-other attributes": [*head, low(attributes=3)],
    "bad-shared addresses": [*head, low(), resource(UNACCEPTED, 1 << 47, GIB)],
    "bad-a size that wraps": [*head, low(), resource(UNACCEPTED, 4 * GIB, 2**64 - GIB)],
    "bad-a longer descriptor": [*head, low()[:2] + b"\x38" + low()[3:]],
    "bad-no hand-off table": [*head[1:], low()],
}
for name, hobs in maps.items():
    Path(sys.argv[2], name).write_bytes(b"".join(hobs) + hob(0xFFFF, b""))
address = next(start for start, _, kind in layout if kind == TD_HOB)
Path(sys.argv[2], "address").write_text(hex(address))

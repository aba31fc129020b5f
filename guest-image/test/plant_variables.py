"""Prints a firmware whose empty variable volume has been filled as a host might fill it.

The boot variables name \\planted.efi on any disk. The Secure Boot pair is there because the
kernel logs it, which shows whether the store was read at all.

Usage: plant_variables.py FIRMWARE
"""

import struct
import sys
from pathlib import Path
from uuid import UUID

GLOBAL = UUID("8be4df61-93ca-11d2-aa0d-00e098032b8c").bytes_le
STORE = UUID("aaf32c78-947b-439a-a180-2e144ec37792").bytes_le
STORE_OFFSET, FIRST_VARIABLE = 0x48, 0x64
ADDED, LASTING_AND_VISIBLE = 0x3F, 7


def wide(text):
    return (text + "\0").encode("utf-16-le")


def variable(name, value):
    name = wide(name)
    header = struct.pack(
        "<HBxI28xII", 0x55AA, ADDED, LASTING_AND_VISIBLE, len(name), len(value)
    )
    record = header + GLOBAL + name + value
    return record + b"\xff" * (-len(record) % 4)


def boot_option(file):
    name = wide(file)
    path = struct.pack("<BBH", 4, 4, 4 + len(name)) + name + b"\x7f\xff\x04\x00"
    return struct.pack("<IH", 1, len(path)) + wide("planted") + path


firmware = bytearray(Path(sys.argv[1]).read_bytes())
records = (
    variable("Boot0051", boot_option("\\planted.efi"))
    + variable("BootOrder", b"\x51\0")
    + variable("BootNext", b"\x51\0")
    + variable("SecureBoot", b"\1")
    + variable("SetupMode", b"\0")
)
place = slice(FIRST_VARIABLE, FIRST_VARIABLE + len(records))
if not firmware.startswith(STORE, STORE_OFFSET) or set(firmware[place]) != {0xFF}:
    sys.exit(f"{sys.argv[1]} does not begin with an empty variable store")
firmware[place] = records
sys.stdout.buffer.write(firmware)

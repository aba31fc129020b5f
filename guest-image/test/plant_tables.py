"""Writes a host's own ACPI tables for q35, with one bytecode in every kind of definition block.

QEMU can add tables but not replace its DSDT, so this is a whole set: DIR/tables and DIR/loader,
for fw_cfg's etc/acpi/tables and etc/table-loader.

Usage: plant_tables.py AML DIR
"""

import struct
import sys
from pathlib import Path

HEADER_SIZE = 36
BLOB = b"etc/acpi/tables"
ALLOCATE, ADD_POINTER = 1, 2


def table(signature, revision, body):
    size = HEADER_SIZE + len(body)
    header = struct.pack(
        "<4sIBx6s8s12x", signature, size, revision, b"HOST  ", b"PLANTED "
    )
    whole = bytearray(header + body)
    whole[9] = -sum(whole) % 256
    return bytes(whole)


def fadt():
    """The power-management ports are where the firmware puts them."""
    fields = bytearray(244)
    struct.pack_into("<H", fields, 46, 9)  # the SCI's interrupt
    struct.pack_into("<I4xI8xI8xBBxB", fields, 56, 0x600, 0x604, 0x608, 4, 2, 4)
    return table(b"FACP", 3, fields[HEADER_SIZE:])


def madt():
    processor = struct.pack("<4BI", 0, 8, 0, 0, 1)
    io_apic = struct.pack("<4BII", 1, 12, 0, 0, 0xFEC00000, 0)
    timer = struct.pack("<4BIH", 2, 10, 0, 0, 2, 0)
    return table(
        b"APIC", 1, struct.pack("<II", 0xFEE00000, 1) + processor + io_apic + timer
    )


bytecode = Path(sys.argv[1]).read_bytes()[HEADER_SIZE:]
tables = [struct.pack("<4sI56x", b"FACS", 64), fadt(), madt()]
tables += [table(name, 2, bytecode) for name in (b"DSDT", b"SSDT", b"PSDT", b"OSDT")]

# The firmware installs whatever a pointer leads to, so the blob opens with one for each table.
loader = struct.pack("<I56sIB63x", ALLOCATE, BLOB, 64, 1)
pointers, offset = b"", 8 * len(tables)
for each in tables:
    loader += struct.pack("<I56s56sIB7x", ADD_POINTER, BLOB, BLOB, len(pointers), 8)
    pointers += struct.pack("<Q", offset)
    offset += len(each)

Path(sys.argv[2], "tables").write_bytes(pointers + b"".join(tables))
Path(sys.argv[2], "loader").write_bytes(loader)

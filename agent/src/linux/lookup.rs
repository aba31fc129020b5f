//! The BPF program that gives connections to wrapped ports to the agent, whoever else listens there.
//!
//! The kernel runs it for each new TCP connection of the sandbox:
//!
//! | It came in on | With              | And its port is wrapped | So it goes to     |
//! | ------------- | ----------------- | ----------------------- | ----------------- |
//! | The loopback  | No loopback target | Outbound               | The second listener |
//! | Anything else | No loopback source | Inbound                | The first           |
//!
//! The network can forge neither the interface nor, as the kernel drops those, a loopback source.

use std::{
    io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

/// From `linux/bpf.h`.
const MAP_CREATE: i32 = 0;
const MAP_UPDATE_ELEM: i32 = 2;
const PROG_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;
const MAP_TYPE_SOCKMAP: u32 = 15;
const PROG_TYPE_SK_LOOKUP: u32 = 30;
const ATTACH_SK_LOOKUP: u32 = 36;
const MAP_LOOKUP_ELEM: i32 = 1;
const SK_RELEASE: i32 = 86;
const SK_ASSIGN: i32 = 124;

/// Offsets in `struct bpf_sk_lookup`. Each IPv4 address is followed by the IPv6 one, and one of them is zero.
const PROTOCOL: i16 = 12;
const REMOTE_ADDRESS: i16 = 16;
const LOCAL_ADDRESS: i16 = 40;
const LOCAL_PORT: i16 = 60;
const INTERFACE: i16 = 64;
const LOOPBACK_INDEX: i32 = 1;

/// Opcodes, from the kernel's `Documentation/bpf/standardization/instruction-set.rst`.
const LOAD_32: u8 = 0x61;
const STORE_32: u8 = 0x62;
const LOAD_WIDE: u8 = 0x18;
const SET: u8 = 0xb7;
const COPY: u8 = 0xbf;
const ADD: u8 = 0x07;
const AND: u8 = 0x57;
const JUMP: u8 = 0x05;
const IF_EQUAL: u8 = 0x15;
const UNLESS_EQUAL: u8 = 0x55;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
const STACK: u8 = 10;
/// As the source of a `LOAD_WIDE`.
const MAP_DESCRIPTOR: u8 = 1;

#[derive(Clone, Copy, PartialEq)]
enum Label {
    Side(i32),
    Ports(i32),
    Assign,
    Pass,
    Drop,
}

#[derive(Default)]
struct Program {
    code: Vec<[u8; 8]>,
    labels: Vec<(Label, usize)>,
    jumps: Vec<(Label, usize)>,
}

/// The program lasts as long as what this gives. The listeners and ports are inbound, then outbound.
pub fn attach(listeners: [&impl AsRawFd; 2], ports: [Vec<u16>; 2]) -> io::Result<OwnedFd> {
    let map = open(MAP_CREATE, &[MAP_TYPE_SOCKMAP, 4, 8, 2])?;
    for (key, listener) in (0u32..).zip(listeners) {
        let value = u64::from(listener.as_raw_fd().cast_unsigned());
        bpf(
            MAP_UPDATE_ELEM,
            &[[number(&map), 0], halves(&raw const key), halves(&raw const value)].concat(),
        )?;
    }
    let code = assemble(map.as_raw_fd(), ports);
    let mut load =
        [[PROG_TYPE_SK_LOOKUP, code.len() as u32], halves(code.as_ptr()), halves(c"Apache-2.0".as_ptr())]
            .concat();
    // Up to `expected_attach_type`.
    load.resize(17, 0);
    load.push(ATTACH_SK_LOOKUP);
    let (program, namespace) = (open(PROG_LOAD, &load)?, std::fs::File::open("/proc/self/ns/net")?);
    open(LINK_CREATE, &[number(&program), number(&namespace), ATTACH_SK_LOOKUP])
}

fn assemble(map: i32, ports: [Vec<u16>; 2]) -> Vec<[u8; 8]> {
    let (context, socket, outcome) = (6, 7, 8);
    let mut p = Program::default();
    p.put(COPY, context, 1, 0, 0);
    p.put(LOAD_32, 2, context, PROTOCOL, 0);
    p.jump(UNLESS_EQUAL, 2, libc::IPPROTO_TCP, Label::Pass);
    p.put(LOAD_32, 2, context, INTERFACE, 0);
    p.jump(IF_EQUAL, 2, LOOPBACK_INDEX, Label::Side(1));
    for ((side, address), ports) in (0..).zip([REMOTE_ADDRESS, LOCAL_ADDRESS]).zip(ports) {
        p.label(Label::Side(side));
        p.put(LOAD_32, 2, context, address, 0);
        p.put(AND, 2, 0, 0, 0xff);
        p.jump(IF_EQUAL, 2, 127, Label::Pass);
        for (word, of_loopback) in (1..).zip([0, 0, 0, 1i32.to_be()]) {
            p.put(LOAD_32, 2, context, address + 4 * word, 0);
            p.jump(UNLESS_EQUAL, 2, of_loopback, Label::Ports(side));
        }
        p.jump(JUMP, 0, 0, Label::Pass);
        p.label(Label::Ports(side));
        p.put(STORE_32, STACK, 0, -4, side);
        p.put(LOAD_32, 2, context, LOCAL_PORT, 0);
        ports.into_iter().for_each(|port| p.jump(IF_EQUAL, 2, port.into(), Label::Assign));
        p.jump(JUMP, 0, 0, Label::Pass);
    }
    p.label(Label::Assign);
    p.put(LOAD_WIDE, 1, MAP_DESCRIPTOR, 0, map);
    p.put(0, 0, 0, 0, 0);
    p.put(COPY, 2, STACK, 0, 0);
    p.put(ADD, 2, 0, 0, -4);
    p.put(CALL, 0, 0, 0, MAP_LOOKUP_ELEM);
    p.jump(IF_EQUAL, 0, 0, Label::Drop);
    p.put(COPY, socket, 0, 0, 0);
    p.put(COPY, 1, context, 0, 0);
    p.put(COPY, 2, socket, 0, 0);
    p.put(SET, 3, 0, 0, 0);
    p.put(CALL, 0, 0, 0, SK_ASSIGN);
    p.put(COPY, outcome, 0, 0, 0);
    p.put(COPY, 1, socket, 0, 0);
    p.put(CALL, 0, 0, 0, SK_RELEASE);
    p.jump(UNLESS_EQUAL, outcome, 0, Label::Drop);
    for (label, verdict) in [(Label::Pass, 1), (Label::Drop, 0)] {
        p.label(label);
        p.put(SET, 0, 0, 0, verdict);
        p.put(EXIT, 0, 0, 0, 0);
    }
    p.finish()
}

impl Program {
    fn put(&mut self, opcode: u8, to: u8, from: u8, offset: i16, value: i32) {
        let ([a, b], [c, d, e, f]) = (offset.to_le_bytes(), value.to_le_bytes());
        self.code.push([opcode, from << 4 | to, a, b, c, d, e, f]);
    }

    fn jump(&mut self, opcode: u8, register: u8, value: i32, to: Label) {
        self.jumps.push((to, self.code.len()));
        self.put(opcode, register, 0, 0, value);
    }

    fn label(&mut self, label: Label) {
        self.labels.push((label, self.code.len()));
    }

    /// Every jump is forward.
    fn finish(mut self) -> Vec<[u8; 8]> {
        for (label, to) in self.labels {
            for &(_, from) in self.jumps.iter().filter(|(wanted, _)| *wanted == label) {
                self.code[from][2..4].copy_from_slice(&((to - from - 1) as i16).to_le_bytes());
            }
        }
        self.code
    }
}

fn number(file: &impl AsRawFd) -> u32 {
    file.as_raw_fd().cast_unsigned()
}

fn halves<T>(pointer: *const T) -> [u32; 2] {
    let address = pointer.expose_provenance() as u64;
    [address as u32, (address >> 32) as u32]
}

/// For a command that makes a descriptor.
fn open(command: i32, attributes: &[u32]) -> io::Result<OwnedFd> {
    // SAFETY: the descriptor is new, and nothing else owns it.
    bpf(command, attributes).map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) })
}

/// `attributes` is the beginning of `union bpf_attr`. The kernel takes the rest as zeros.
fn bpf(command: i32, attributes: &[u32]) -> io::Result<i32> {
    // SAFETY: for these commands the kernel only reads the attributes, and what `attach` points them to,
    // all of which outlives the call. It checks each address.
    match unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes)) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

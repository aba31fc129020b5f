//! vsock ports.

/// The agent's API in the clear, for the host.
pub const AGENT_HOST: u32 = 1;
/// The agent's API over mutual TLS, for owners.
pub const AGENT_OWNER: u32 = 2;
/// The Root VM's API over TLS, for container VMs.
pub const ROOT_VM: u32 = 3;
// 4 is the Root VM's too: `tcx_transport::health::PORT`.

/// No vsock port, but one of TCP: in a pod's namespace on its node, the shim relays this port of the
/// loopback to [`AGENT_OWNER`], so that `kubectl port-forward` reaches it.
pub const POD_CONSOLE: u16 = 65445;

/// To a VM that has an address on its host's own network, the host is at this one.
pub const HOST_GATEWAY: std::net::Ipv4Addr = std::net::Ipv4Addr::new(169, 254, 1, 1);

/// What a guest can dial on its host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostPort {
    /// The `GuestHost` service.
    Service = 0,
    /// A plain relay to the next link of the chain: from a container VM to the Root VM's
    /// [`ROOT_VM`] port, and from the Root VM to the Deploy Service.
    Upstream = 1,
    /// The simulated security processor. The guest writes 64 bytes of report data, and reads
    /// a big-endian u32 and then an encoded `Evidence` of that length.
    Simulator = 2,
}

impl HostPort {
    /// The port for the guest with this CID. Under the kernel's vhost-vsock all guests share
    /// the host's ports, so each has its own, which a process of its own can hold.
    pub fn number(self, cid: u32) -> u32 {
        (cid & 0x00ff_ffff) << 4 | 0x4000_0000 | self as u32
    }
}

/// The scratch disks of a VM of the warm pool: a writable disk, and room for a sealed layer.
pub const REHEARSAL_LUNS: [u32; 2] = [0, 1];
/// The size of the first.
pub const REHEARSAL_MIB: u32 = 64;
/// The blocks of the layer's file system.
pub const REHEARSAL_BLOCKS: u64 = 256;

//! The Root VM's sign of life: to each connection on [`PORT`] it writes one line of figures, and closes.

use tcx_proto::ports;

pub const PORT: u32 = ports::ROOT_VM + 1;
/// The host reads no more than this.
pub const MAX_LINE: u64 = 256;

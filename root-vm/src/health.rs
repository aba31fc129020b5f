//! What the Root VM tells its host of itself: that it runs, and how much it holds. None of it is secret.

use std::fs;

use tcx_transport::Io;
use tokio::io::AsyncWriteExt;

pub async fn answer(mut io: impl Io) {
    let files = fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    let memory = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let used = kib(&memory, "MemTotal:").saturating_sub(kib(&memory, "MemAvailable:"));
    // The host asks again soon.
    let _ = io.write_all(format!("files={files} memory_kib={used}\n").as_bytes()).await;
}

fn kib(meminfo: &str, field: &str) -> u64 {
    let value = meminfo.split_whitespace().skip_while(|word| *word != field).nth(1);
    value.and_then(|value| value.parse().ok()).unwrap_or(0)
}

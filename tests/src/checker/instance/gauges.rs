//! What this process holds, once a second. It needs Linux's `/proc`.

use std::time::Duration;

use crate::history::{Gauges, Recorder, What};

pub async fn report(recorder: Recorder) {
    while let Some(gauges) = measure() {
        recorder.record(What::Gauges(gauges));
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

fn measure() -> Option<Gauges> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let resident = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:"))?;
    let files = std::fs::read_dir("/proc/self/fd").ok()?.flatten();
    let targets = files.filter_map(|file| std::fs::read_link(file.path()).ok());
    Some(Gauges {
        resident_kib: resident.split_whitespace().next()?.parse().ok()?,
        tasks: tokio::runtime::Handle::current()
            .metrics()
            .num_alive_tasks() as u64,
        sockets: targets
            .filter(|target| target.to_string_lossy().starts_with("socket:"))
            .count() as u64,
    })
}

//! What this process holds, once a second. It needs Linux's `/proc`.

use std::time::Duration;

use cachekit::Cache;
use cachekit_tests::host::resident_kib;

use crate::history::{Gauges, Recorder, What};

pub async fn report(recorder: Recorder, cache: Cache) {
    while let Some(gauges) = measure(&cache) {
        recorder.record(What::Gauges(gauges));
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

fn measure(cache: &Cache) -> Option<Gauges> {
    let files = std::fs::read_dir("/proc/self/fd").ok()?.flatten();
    let targets = files.filter_map(|file| std::fs::read_link(file.path()).ok());
    let templates = cache.stats().templates;
    let hits = |template| {
        templates
            .get(template)
            .map_or(0, |counts| counts.hits + counts.near_hits)
    };
    Some(Gauges {
        near_hits: templates.values().map(|counts| counts.near_hits).sum(),
        nested_hits: hits("nested:{shelf}"),
        joined_hits: hits("joined:{shelf}"),
        resident_kib: resident_kib()?,
        tasks: tokio::runtime::Handle::current()
            .metrics()
            .num_alive_tasks() as u64,
        sockets: targets
            .filter(|target| target.to_string_lossy().starts_with("socket:"))
            .count() as u64,
    })
}

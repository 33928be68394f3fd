//! Hits, misses and writes on Redis, beside the `cached` crate's Redis macro.

use crate::Options;
use crate::contest::{Contender, Table};
use crate::subjects::{self, product, world};
use crate::values::Ids;

const PEER: &str = "`cached`";

macro_rules! reads {
    ($table:expr, $case:literal, $subject:ident, $ids:expr, $tasks:expr) => {
        reads!($table, $case, $subject, $ids, $tasks, plain, direct)
    };
    ($table:expr, $case:literal, $subject:ident, $ids:expr, $tasks:expr, $cache:ident, $peer:ident) => {
        if $table.wants($case) {
            subjects::start().await?;
            let ours = |id| subjects::$subject::ours(&world().$cache, id);
            let ours = Contender::over("cachekit", $ids, ours).await;
            let peer = [Contender::over(PEER, $ids, subjects::$subject::$peer).await];
            for tasks in $tasks {
                $table.contest($case, tasks, &ours, &peer).await;
            }
        }
    };
}

pub async fn run(options: &Options) -> anyhow::Result<()> {
    let table = Table::begin(options, "On Redis");
    let many = Ids::Uniform(if options.small { 100 } else { 10_000 });
    let few = Ids::Uniform(if options.small { 4 } else { 1_000 });
    let large = Ids::Uniform(if options.small { 2 } else { 32 });
    let skewed = Ids::Skewed(many.all().end);

    reads!(table, "Hit, 200 B struct", product, many, [1, 8, 64, 512]);
    reads!(table, "Hit, 200 B, skewed keys", product, skewed, [64, 512]);
    reads!(table, "Hit, 200 B, UUID keys", by_uuid, many, [1, 64]);
    reads!(table, "Hit, 200 B, text keys", by_email, many, [1, 64]);
    reads!(table, "Hit, 16 B", tiny, many, [1, 64]);
    reads!(table, "Hit, 16 KB string", page, few, [1, 64]);
    reads!(table, "Hit, 16 KB nested structs", order, few, [1, 64]);
    reads!(table, "Hit, 50 KB of numbers", numbers, few, [1, 64]);
    reads!(table, "Hit, 1 MB list", catalogue, large, [1, 8]);
    reads!(
        table,
        "Hit, 200 B, 1 ms link",
        product,
        few,
        [1, 64, 512],
        distant,
        distant
    );
    reads!(
        table,
        "Miss and fill, 200 B",
        product,
        Ids::Fresh,
        [1, 64, 512]
    );
    reads!(
        table,
        "Miss and fill, 16 KB nested",
        order,
        Ids::Fresh,
        [64]
    );
    for percent in [5, 20] {
        with_writes(&table, many, percent).await?;
    }
    Ok(())
}

/// A write is a fence and a release for cachekit, and one `DEL` for the peer.
async fn with_writes(table: &Table<'_>, ids: Ids, percent: u64) -> anyhow::Result<()> {
    let case = format!("200 B, {percent}% writes");
    if !table.wants(&case) {
        return Ok(());
    }
    let cache = &subjects::start().await?.plain;
    product::direct(0).await;
    let is_write = move |random: u64| random % 100 < percent;
    let ours = Contender::new("cachekit", move |random| async move {
        match is_write(random) {
            true => product::ours_write(cache, ids.pick(random)).await,
            false => drop(product::ours(cache, ids.pick(random)).await),
        }
    });
    let peer = Contender::new(PEER, move |random| async move {
        match is_write(random) {
            true => product::direct_write(ids.pick(random)).await,
            false => drop(product::direct(ids.pick(random)).await),
        }
    });
    table.contest(&case, 64, &ours, &[peer]).await;
    Ok(())
}

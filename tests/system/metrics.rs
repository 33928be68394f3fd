//! What the `metrics` feature emits, and that the dashboard, the alerts and the docs agree with it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cachekit::{Cache, Eviction, Follower, MemoryBackend, key};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use serde_json::Value;

const ALERTS: &str = include_str!("../../ops/alerts.yml");
const DASHBOARD: &str = include_str!("../../ops/dashboard.json");
const MANUAL: &str = include_str!("../../docs/observability.md");

/// Prometheus adds these to whatever it scrapes.
const TARGET_LABELS: [&str; 2] = ["job", "instance"];

/// The sum of the series that have this name and all of these labels.
pub fn total(scrape: &str, name: &str, labels: &[&str]) -> f64 {
    let series = scrape.lines().filter_map(|line| {
        let (held, value) = line
            .strip_prefix(name)?
            .strip_prefix('{')?
            .rsplit_once(' ')?;
        let is_wanted = labels.iter().all(|label| held.contains(label));
        is_wanted.then(|| value.parse::<f64>().unwrap())
    });
    let sum = series.reduce(|a, b| a + b);
    sum.unwrap_or_else(|| panic!("no {name} with {labels:?} in:\n{scrape}"))
}

fn prometheus() -> PrometheusRecorder {
    PrometheusBuilder::new().build_recorder()
}

fn scrape(cache: &Cache, recorder: &PrometheusRecorder) -> String {
    metrics::with_local_recorder(recorder, || cache.publish_metrics());
    recorder.handle().render()
}

async fn read(cache: &Cache, id: u32) {
    let load = async {
        tokio::time::sleep(Duration::from_millis(30)).await;
        id
    };
    cache.entry::<u32>(key!("item:{id}")).or_load(load).await;
}

/// Three reads, two loads of 30 ms, an eviction and both followers.
async fn used_cache() -> Cache {
    let cache = Cache::builder(MemoryBackend::new()).namespace("shop");
    let cache = cache.build();
    for id in [1, 2, 1] {
        read(&cache, id).await;
    }
    let eviction = Eviction::from(key!("item:2")).origin("shop::remove");
    cache.evict(eviction).await;
    cache.report_lag(Follower::Outbox, Duration::from_millis(1500));
    cache.report_lag(Follower::Cdc, Duration::from_secs(4));
    cache
}

#[tokio::test(start_paused = true)]
async fn a_scrape_shows_what_the_cache_did() {
    let scrape = scrape(&used_cache().await, &prometheus());
    let template = r#"template="item:{id}""#;
    for (name, label, expected) in [
        ("reads_total", template, 3.0),
        ("reads_total", r#"outcome="miss""#, 2.0),
        ("loads_total", template, 2.0),
        ("loads_within_total", r#"le="0.025""#, 0.0),
        ("loads_within_total", r#"le="0.05""#, 2.0),
        ("loads_within_total", r#"le="+Inf""#, 2.0),
        ("load_microseconds_total", template, 60_000.0),
        ("fills_total", template, 2.0),
        ("audit_mismatches_total", template, 0.0),
        ("evictions_total", r#"function="shop::remove""#, 1.0),
        ("lag_seconds", r#"follower="outbox""#, 1.5),
        ("lag_seconds", r#"follower="cdc""#, 4.0),
        ("backend_trusted", r#"cache="shop""#, 1.0),
    ] {
        let found = total(&scrape, &format!("cachekit_{name}"), &[label]);
        assert_eq!(found, expected, "{name} with {label}");
    }
    assert!(!scrape.contains("item:1"), "a key is a label:\n{scrape}");
}

#[tokio::test(start_paused = true)]
async fn publishing_again_counts_nothing_twice_and_caches_of_one_namespace_add_up() {
    let (one, other, recorder) = (used_cache().await, used_cache().await, prometheus());
    let reads = |cache| total(&scrape(cache, &recorder), "cachekit_reads_total", &[]);
    assert_eq!([reads(&one), reads(&one), reads(&other)], [3.0, 3.0, 6.0]);
    read(&one, 1).await;
    assert_eq!(reads(&one), 7.0);
}

#[tokio::test(start_paused = true)]
async fn the_background_publisher_keeps_up_and_ends_with_its_cache() {
    let recorder = prometheus();
    let _in_use = metrics::set_default_local_recorder(&recorder);
    let tasks = || {
        tokio::runtime::Handle::current()
            .metrics()
            .num_alive_tasks()
    };
    let cache = Cache::memory();
    cache.publish_metrics_every(Duration::from_secs(1));
    for reads in [1.0, 2.0] {
        read(&cache, 1).await;
        tokio::time::sleep(Duration::from_secs(2)).await;
        let scrape = recorder.handle().render();
        assert_eq!(total(&scrape, "cachekit_reads_total", &[]), reads);
    }
    assert_eq!(tasks(), 1);
    drop(cache);
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(tasks(), 0);
}

/// For each metric, its labels and their values.
struct Emitted(BTreeMap<String, BTreeMap<String, BTreeSet<String>>>);

impl Emitted {
    async fn by(recorder: PrometheusRecorder) -> Self {
        let mut emitted = Self(BTreeMap::new());
        let scrape = scrape(&used_cache().await, &recorder);
        for line in scrape.lines().filter(|line| line.starts_with("cachekit")) {
            let (name, labels) = line.split_once('{').unwrap();
            let known = emitted.0.entry(name.into()).or_default();
            for (label, value) in matchers(labels) {
                known.entry(label.into()).or_default().insert(value.into());
            }
        }
        emitted
    }

    /// Checks a query and the labels that its text shows, and returns the metrics that it reads.
    fn check<'a>(&self, query: &'a str, shown: &[&str]) -> Result<Vec<&'a str>, String> {
        let code = query.split('"').step_by(2);
        let words = code.flat_map(|code| code.split_inclusive(|c| !is_in_a_name(c)));
        let (metrics, labels): (Vec<_>, Vec<_>) = words
            .filter(|word| !word.ends_with('(') && word.starts_with(char::is_alphabetic))
            .map(|word| word.trim_end_matches(|c| !is_in_a_name(c)))
            .filter(|word| !["by", "max", "min", "sum"].contains(word))
            .partition(|word| word.starts_with("cachekit"));
        if metrics.is_empty() {
            return Err("it reads no metric of ours".into());
        }
        if let Some(lost) = shown.iter().find(|label| !labels.contains(label))
            && query.contains(" by ")
        {
            return Err(format!("its result has no label {lost}"));
        }
        for metric in &metrics {
            let known = self.0.get(*metric).ok_or(format!("no metric {metric}"))?;
            for label in labels.iter().chain(shown) {
                if !known.contains_key(*label) && !TARGET_LABELS.contains(label) {
                    return Err(format!("{metric} has no label {label}"));
                }
            }
            for (label, values) in matchers(query).filter(|(_, value)| !value.starts_with('$')) {
                if let Some(value) = values.split('|').find(|v| !known[label].contains(*v)) {
                    return Err(format!("{label} is never {value}"));
                }
            }
        }
        Ok(metrics)
    }

    fn assert_ok<'a>(&self, query: &'a str, shown: &[&str]) -> Vec<&'a str> {
        let checked = self.check(query, shown);
        checked.unwrap_or_else(|fault| panic!("{query}: {fault}"))
    }
}

fn is_in_a_name(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// Each `label="value"`, whatever its operator.
fn matchers(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let before = text.split('"').step_by(2);
    let labels = before.filter_map(|code| {
        let code = code.trim_end_matches(['=', '!', '~']);
        code.rsplit(|c| !is_in_a_name(c)).next()
    });
    labels.zip(text.split('"').skip(1).step_by(2))
}

fn names_after<'a>(text: &'a str, marker: &'a str) -> Vec<&'a str> {
    let rests = text.split(marker).skip(1);
    rests
        .filter_map(|rest| rest.split(|c| !is_in_a_name(c)).next())
        .collect()
}

#[tokio::test(start_paused = true)]
async fn the_alerts_name_only_metrics_and_labels_that_are_emitted() {
    let emitted = Emitted::by(prometheus()).await;
    let alerts: Vec<_> = ALERTS.split("- alert: ").skip(1).collect();
    assert!(!alerts.is_empty());
    for alert in alerts {
        let (_, rest) = alert.split_once("expr: ").unwrap();
        emitted.assert_ok(rest.lines().next().unwrap(), &names_after(rest, "$labels."));
    }
}

#[tokio::test(start_paused = true)]
async fn the_dashboard_shows_every_metric_and_names_nothing_else() {
    let emitted = Emitted::by(prometheus()).await;
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let mut shown = BTreeSet::new();
    for panel in dashboard["panels"].as_array().unwrap() {
        for target in panel["targets"].as_array().unwrap() {
            let legend = names_after(target["legendFormat"].as_str().unwrap(), "{{");
            shown.extend(emitted.assert_ok(target["expr"].as_str().unwrap(), &legend));
        }
    }
    assert_eq!(shown, emitted.0.keys().map(String::as_str).collect());

    let variables = dashboard["templating"]["list"].as_array().unwrap();
    for variable in variables.iter().filter(|v| v["type"] == "query") {
        emitted.assert_ok(variable["query"].as_str().unwrap(), &[]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_misspelt_metric_label_or_value_fails_the_check() {
    let emitted = Emitted::by(prometheus()).await;
    let by_key = "sum by (job, key) (cachekit_loads_total)";
    let by_job = "sum by (job) (cachekit_loads_total)";
    let misspelt = r#"cachekit_reads_total{outcome=~"hit|mis"}"#;
    for (query, shown, fault) in [
        ("rate(cachekit_hits_total[5m])", "job", "no metric"),
        ("cachekit_lag_seconds", "template", "no label template"),
        (by_key, "job", "no label key"),
        (by_job, "cache", "no label cache"),
        (misspelt, "job", "never mis"),
    ] {
        let found = emitted.check(query, &[shown]).unwrap_err();
        assert!(found.contains(fault), "{query}: {found}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_manual_lists_the_metrics_under_either_naming_of_the_exporter() {
    let rows = names_after(MANUAL, "| `cachekit_").into_iter();
    let listed: BTreeSet<_> = rows.map(|name| format!("cachekit_{name}")).collect();
    for recommended in [false, true] {
        let builder = PrometheusBuilder::new().with_recommended_naming(recommended);
        let emitted = Emitted::by(builder.build_recorder()).await;
        assert_eq!(listed, emitted.0.into_keys().collect());
    }
}

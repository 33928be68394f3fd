//! `timeline`, on logs that real instances wrote and on made-up ones.

use std::path::{Path, PathBuf};

use cachekit::{Eviction, key};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::oneshot;
use tracing::instrument::WithSubscriber;
use tracing::{Dispatch, Instrument, Level, info_span};

use crate::support::{Database, Finished, Service, cachekit, finish};

fn logger(path: &Path, flatten: bool) -> Dispatch {
    let logs = tracing_subscriber::fmt().json().flatten_event(flatten);
    let file = std::fs::File::create(path).unwrap();
    logs.with_max_level(Level::DEBUG)
        .with_writer(file)
        .finish()
        .into()
}

async fn timeline(files: &[PathBuf], arguments: &[&str]) -> Finished {
    let mut command = cachekit(&["timeline"]);
    command.args(files).args(arguments);
    finish(command).await
}

/// Run with `--nocapture` to see the drawing that docs/cli.md shows.
#[tokio::test]
async fn the_slow_reader_race_is_drawn_from_real_logs() {
    let (service, database) = (Service::new().await, Database::postgres().await);
    database
        .run("CREATE TABLE products AS SELECT 42 AS id, 1::int8 AS version")
        .await;
    let pool = sqlx::PgPool::connect(&database.url).await.unwrap();
    let query = |sql: &'static str| sqlx::query_scalar::<_, i64>(sql).fetch_one(&pool);
    let [a, b] = [(); 2].map(|()| Service::cache_at(&service.redis.url(), "shop"));
    for instance in [&a, &b] {
        instance.ping().await.unwrap();
    }
    let directory = TempDir::new().unwrap();
    let files = ["a.log", "b.log"].map(|name| directory.path().join(name));
    let (log_a, log_b) = (logger(&files[0], false), logger(&files[1], true));
    let (has_read, after_read) = oneshot::channel();
    let (has_written, after_write) = oneshot::channel();

    let entry = || {
        a.entry::<i64>(key!("product:42"))
            .version(|version| *version)
    };
    let reader = async {
        let slow = entry().or_load(async {
            let row = query("SELECT version FROM products").await;
            has_read.send(()).unwrap();
            after_write.await.unwrap();
            row
        });
        let first = slow
            .instrument(info_span!("request", trace_id = "read-1"))
            .await;
        let next = entry().or_load(query("SELECT version FROM products"));
        let second = next
            .instrument(info_span!("request", trace_id = "read-2"))
            .await;
        (first.unwrap(), second.unwrap())
    };
    let writer = async {
        after_read.await.unwrap();
        let write = b
            .write::<i64>(Eviction::from(key!("product:42")))
            .version(|version| *version);
        let update = write.run(query("UPDATE products SET version = 2 RETURNING version"));
        let request = info_span!("request", request_id = "write-1");
        let handler = info_span!(parent: &request, "set_price");
        update.instrument(handler).await.unwrap();
        has_written.send(()).unwrap();
    };
    let (versions, ()) = tokio::join!(reader.with_subscriber(log_a), writer.with_subscriber(log_b));
    assert_eq!(versions, (1, 2));

    let history = timeline(&files, &["--key", "product:42", "--json"])
        .await
        .json();
    assert_eq!(history["instances"], json!([a.instance(), b.instance()]));
    let events = history["events"].as_array().unwrap().iter();
    let events: Vec<_> = events
        .map(|e| json!([e["event"], e["trace_id"], e["race"]]))
        .collect();
    let expected = json!([
        ["cache_get", "read-1", null],
        ["cache_fence", "write-1", null],
        ["cache_evict", "write-1", null],
        ["db_read", "read-1", null],
        ["fill_refused", "read-1", {"verdict": "refused", "write": 1}],
        ["cache_get", "read-2", null],
        ["db_read", "read-2", null],
        ["cache_set", "read-2", null],
    ]);
    assert_eq!(Value::from(events), expected);

    let drawing = timeline(&files, &[]).await.succeeded();
    println!("{drawing}");
    let column = |words: &str| drawing.lines().find_map(|line| line.find(words)).unwrap();
    assert_eq!(
        column("fill refused: lease lost (v1)  <- RACE"),
        column(&format!("instance {}", a.instance()))
    );
    assert_eq!(
        column("evict (v2)"),
        column(&format!("instance {}", b.instance()))
    );
    assert_eq!(drawing.matches("RACE:").count(), 1);
}

/// An event that ended at `end` ms and took `took` ms.
fn event(instance: &str, (end, took): (u64, u64), name: &str, outcome: &str) -> Value {
    json!({
        "timestamp": format!("2025-01-01T00:00:00.{end:03}Z"),
        "fields": {
            "event": name, "outcome": outcome, "namespace": "shop", "key": "product:42",
            "instance": instance, "duration_us": took * 1000,
        },
    })
}

fn with(mut event: Value, field: &str, value: impl Into<Value>) -> Value {
    event["fields"][field] = value.into();
    event
}

async fn timeline_of(lines: &[impl ToString], arguments: &[&str]) -> Finished {
    timeline_of_files(&[joined(lines.iter().map(ToString::to_string))], arguments).await
}

fn joined(lines: impl IntoIterator<Item = impl ToString>) -> String {
    let lines: Vec<_> = lines.into_iter().map(|line| line.to_string()).collect();
    lines.join("\r\n")
}

/// The files are named `0.log`, `1.log` and so on.
async fn timeline_of_files(contents: &[impl AsRef<[u8]>], arguments: &[&str]) -> Finished {
    let directory = TempDir::new().unwrap();
    let mut files = Vec::new();
    for (number, content) in contents.iter().enumerate() {
        files.push(directory.path().join(format!("{number}.log")));
        std::fs::write(&files[number], content).unwrap();
    }
    timeline(&files, arguments).await
}

/// A hit at `end` ms, in a request whose id is not ASCII.
fn hit(end: u64) -> Value {
    let mut hit = event("a", (end, 0), "cache_get", "hit");
    hit["spans"] = json!([{"name": "request", "request_id": format!("é{end}")}]);
    hit
}

#[tokio::test]
async fn a_stored_fill_is_marked_only_if_a_write_fell_within_its_load() {
    let load = with(event("a", (50, 30), "db_read", "ok"), "version", 1);
    let fill = with(event("a", (52, 1), "cache_set", "stored"), "version", 1);
    let write = |when, outcome| event("b", when, "cache_evict", outcome);
    let cases = [
        (write((10, 2), "evicted"), Value::Null),
        (write((21, 5), "evicted"), Value::Null),
        (write((60, 2), "evicted"), Value::Null),
        (write((30, 2), "failed"), json!("stored")),
        (
            with(write((10, 2), "evicted"), "version", 2),
            json!("stored"),
        ),
        (
            with(write((30, 2), "evicted"), "key", "#"),
            json!("invalidated"),
        ),
        (
            with(write((30, 2), "evicted"), "key", "#books"),
            json!("invalidated"),
        ),
        (with(write((30, 2), "evicted"), "key", "#toys"), Value::Null),
    ];
    for (write, verdict) in cases {
        let history = timeline_of(&[&load, &fill, &write], &["--json", "--tag", "books"])
            .await
            .json();
        let mut events = history["events"].as_array().unwrap().iter();
        let fill = events.find(|event| event["event"] == "cache_set").unwrap();
        assert_eq!(fill["race"]["verdict"], verdict, "{write}");
    }
}

#[tokio::test]
async fn events_are_found_in_collectors_wrappings_and_other_lines_are_passed_over() {
    let get = |end| event("a", (end, 0), "cache_get", "hit");
    let mut in_another_zone = get(0);
    in_another_zone["timestamp"] = "2025-01-01T01:00:00.004+01:00".into();
    let lines = [
        format!("\u{feff}{}", get(1)),
        "thread 'main' panicked {duration_us".into(),
        format!("shop-1  | {}", get(2)),
        json!({"fields": {"event": "login", "duration_us": 1}}).to_string(),
        format!("{}duration_us", "{\"a\":".repeat(300_000)),
        json!({"log": format!("{}\n", get(3)), "stream": "stdout"}).to_string(),
        in_another_zone.to_string(),
        format!("{}\r{}", get(5), with(get(6), "version", 7.0)),
        get(7).to_string()[..120].to_owned(),
    ];
    let history = timeline_of(&lines, &["--json"]).await.json();
    let times = history["events"]
        .as_array()
        .unwrap()
        .iter()
        .map(|event| event["time"].as_str().unwrap());
    let expected = (1..=6).map(|end| format!("2025-01-01T00:00:00.00{end}000Z"));
    assert_eq!(times.collect::<Vec<_>>(), expected.collect::<Vec<_>>());
    assert_eq!(history["events"][5]["version"], 7);
    assert_eq!(history["damaged_lines"], 1);
}

#[tokio::test]
async fn a_fleet_of_instances_shares_one_column() {
    let get = |n: u64| event(&format!("pod{n}"), (n, 0), "cache_get", "hit");
    let drawing = timeline_of(&(0..50).map(get).collect::<Vec<_>>(), &[])
        .await
        .succeeded();
    assert!(
        drawing.ends_with("\n49.000   pod49 get: hit\n"),
        "{drawing}"
    );
}

#[tokio::test]
async fn a_log_cannot_send_escape_codes_or_forge_lines() {
    let hostile = "\x1b[2J\u{9b}\nRACE: forged";
    let mut line = event(hostile, (1, 0), "cache_get", hostile);
    for field in ["key", "namespace", "trace_id"] {
        line = with(line, field, hostile);
    }
    let drawing = timeline_of(&[&line], &[]).await.succeeded();
    let other = event("a", (2, 0), "cache_get", "hit");
    let choice = timeline_of(&[line, other], &[])
        .await
        .failed_with(2, "--namespace shop --key product:42");
    for output in [drawing, choice] {
        assert!(
            !output.contains(['\x1b', '\u{9b}']) && !output.contains("\nRACE"),
            "{output:?}"
        );
    }
}

#[tokio::test]
async fn logs_that_cannot_be_drawn_say_why() {
    let mut line = event("a", (1, 0), "cache_get", "hit");
    timeline_of(&["plain text"], &[])
        .await
        .failed_with(1, "RUST_LOG=cachekit=debug");
    timeline_of(&[&line], &["--key", "user:1"])
        .await
        .failed_with(1, "none of the 1 ");
    line["timestamp"] = "12.5s".into();
    timeline_of(&[line], &[])
        .await
        .failed_with(1, "line 1: this event has no RFC 3339 timestamp");
}

#[tokio::test]
async fn every_layout_and_export_gives_the_same_history() {
    let events = [hit(1), hit(2), hit(3)];
    let each = |wrap: &dyn Fn(&Value) -> Value| events.iter().map(wrap).collect::<Vec<_>>();
    let text = Value::to_string;
    let journald = |line: Value| json!({"__REALTIME_TIMESTAMP": "1", "MESSAGE": line});
    // What `| json` makes of a flattened event, whose `instance` the scraper's own label hides.
    let labels = &with(hit(1), "instance", "10.0.0.1")["fields"];
    let loki = |values: Vec<Value>| json!({"status": "success", "data": {"result": [{"stream": labels, "values": values}]}});
    let other_lines = vec![json!(["1", "é".repeat(50)]); 30_000];
    let documents = [
        ("lines", each(&Value::clone)),
        ("array", vec![json!(events)]),
        ("array of strings", vec![json!(each(&|e| text(e).into()))]),
        ("journald", each(&|e| journald(text(e).into()))),
        (
            "journald, from a terminal",
            each(&|e| journald(format!("{e}\r").into_bytes().into())),
        ),
        (
            "CloudWatch events",
            vec![json!({"events": each(&|e| json!({"timestamp": 1, "message": text(e)}))})],
        ),
        (
            "CloudWatch Insights",
            vec![json!({"results": each(&|e| json!([{"field": "@message", "value": text(e)}]))})],
        ),
        (
            "Docker's line in CloudWatch",
            each(&|e| json!({"message": json!({"log": text(e)}).to_string()})),
        ),
        ("parsed", each(&|e| json!({"time": 1.5, "record": e}))),
        ("Loki", vec![loki(each(&|e| json!(["1", text(e)])))]),
        (
            "Loki, 3 MB",
            vec![loki(
                [other_lines, each(&|e| json!(["1", text(e)]))].concat(),
            )],
        ),
        (
            "logcli",
            each(&|e| json!({"labels": labels, "line": text(e), "timestamp": e["timestamp"]})),
        ),
        (
            "Grafana",
            vec![json!(each(
                &|e| json!({"line": text(e), "timestamp": "1", "fields": labels})
            ))],
        ),
    ];
    let mut logs = vec![(
        "logcli's text".to_owned(),
        joined(
            events
                .iter()
                .map(|e| format!("2025-01-01 {{app=\"shop\"}} {e}")),
        ),
    )];
    for (name, values) in documents {
        let pretty = joined(values.iter().map(|value| format!("{value:#}")));
        logs.push((format!("{name}, pretty-printed"), pretty));
        logs.push((name.to_owned(), joined(values)));
    }

    let expected = timeline_of(&events, &["--json"]).await.json();
    assert_eq!(expected["events"][2]["trace_id"], "é3");
    let mut misread = Vec::new();
    for (name, log) in logs {
        let Finished { stdout, stderr, .. } = timeline_of_files(&[log], &["--json"]).await;
        if serde_json::from_str(&stdout).ok().as_ref() != Some(&expected) || !stderr.is_empty() {
            misread.push(format!("{name}: {stdout}{stderr}"));
        }
    }
    assert!(misread.is_empty(), "{}", misread.concat());
}

#[tokio::test]
async fn a_line_that_is_cut_anywhere_costs_no_other_event() {
    let whole = event("a", (0, 0), "cache_get", "hit").to_string();
    let cuts = 1..whole.len();
    let mut lines = Vec::new();
    for cut in cuts.clone() {
        let (start, end) = whole.split_at(cut);
        let next = |n: usize| hit((2 * cut + n) as u64).to_string();
        lines.extend([start.to_owned(), next(0), end.to_owned(), next(1)]);
    }
    let history = timeline_of(&lines, &["--json"]).await.json();
    assert_eq!(history["events"].as_array().unwrap().len(), 2 * cuts.len());
    assert!(history["damaged_lines"].as_u64() > Some(0));

    let export = json!({"events": [hit(1), hit(2)]}).to_string();
    let cut = [&export[..export.len() - 9]];
    let history = timeline_of(&cut, &["--json"]).await.json();
    assert_eq!(history["events"].as_array().unwrap().len(), 1);
    assert_eq!(history["damaged_lines"], 1);
}

#[tokio::test]
async fn overlapping_logs_draw_each_event_once() {
    // Two hits in one tick of the clock are two events.
    let (earlier, later) = (joined([1, 2, 2].map(hit)), joined([2, 2, 3].map(hit)));
    let exported = json!([1, 2, 2, 3].map(hit)).to_string();
    let concatenated = joined([&exported, &earlier]);
    for files in [
        vec![&earlier, &later],
        vec![&later, &exported, &later],
        vec![&concatenated],
    ] {
        let history = timeline_of_files(&files, &["--json"]).await.json();
        let events = history["events"].as_array().unwrap().iter();
        let traces: Vec<_> = events.map(|event| &event["trace_id"]).collect();
        assert_eq!(traces, ["é1", "é2", "é2", "é3"]);
    }
}

#[tokio::test]
async fn bytes_that_are_not_utf8_are_named() {
    let good = hit(1).to_string().into_bytes();
    let utf16 = |text: String| text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let ascii = event("b", (2, 0), "cache_get", "hit");
    let gzip = b"\x1f\x8b\x08\x00".to_vec();
    for bad in [
        utf16(format!("\u{feff}{ascii}")),
        utf16(ascii.to_string()),
        gzip,
    ] {
        timeline_of_files(&[&good, &bad], &[])
            .await
            .failed_with(1, "1.log, line 1: this is not UTF-8");
    }
    let finished = timeline_of_files(&[[&good[..], b"\ncaf\xe9\n"].concat()], &[]).await;
    assert!(finished.stderr.contains("line 2: this is not UTF-8"));
    assert!(finished.succeeded().contains("get: hit"));
}

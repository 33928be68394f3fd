//! Tests that cannot run on this machine.

use std::io::Write;

/// Reports the running test as skipped, after which it should return. In CI it fails instead.
///
/// Rust's test runner cannot skip at run time, so the report goes past its output capture, and
/// `tests/run` counts these lines.
pub fn skip(reason: &str) {
    let in_ci = std::env::var_os("CI").is_some_and(|value| !value.is_empty() && value != "false");
    assert!(!in_ci, "this test must run in CI, but {reason}");
    let thread = std::thread::current();
    let line = format!(
        "\nSKIPPED {}: {reason}\n",
        thread.name().unwrap_or("a test")
    );
    let _ = std::io::stderr().write_all(line.as_bytes());
}

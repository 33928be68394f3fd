//! Each misuse is one compile error, on the user's own token, that names the fix.
//!
//! These live here because trybuild checks all of a package's dependencies again, and this one has
//! few. After changing a message, run with `TRYBUILD=overwrite` and read the diff.

use std::fs;

#[test]
fn every_message_matches_its_snapshot() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}

#[test]
fn each_marked_mistake_is_exactly_one_error() {
    for file in fs::read_dir("tests/ui").unwrap() {
        let path = file.unwrap().path();
        if path.extension().is_some_and(|extension| extension == "rs") {
            let source = fs::read_to_string(&path).unwrap();
            let marked: Vec<_> = (1..)
                .zip(source.lines())
                .filter(|(_, line)| line.ends_with("//~"))
                .map(|(number, _)| number)
                .collect();
            let snapshot = fs::read_to_string(path.with_extension("stderr")).unwrap();
            assert_eq!(error_lines(&snapshot), marked, "in {}", path.display());
        }
    }
}

/// The line that each error or warning points to, in ascending order.
fn error_lines(snapshot: &str) -> Vec<u32> {
    let lines: Vec<_> = snapshot.lines().collect();
    let reports = lines
        .windows(2)
        .filter(|pair| pair[0].starts_with("error") || pair[0].starts_with("warning"));
    let mut numbers: Vec<_> = reports
        .map(|pair| pair[1].split(':').nth(1).unwrap().parse().unwrap())
        .collect();
    numbers.sort_unstable();
    numbers
}

//! Each crate's top-level modules import one way.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// The code of a file or folder, without its comments and tests.
fn code(path: &Path) -> String {
    if path.file_stem().is_some_and(|name| name == "tests") {
        return String::new();
    }
    if path.is_dir() {
        let files = fs::read_dir(path).unwrap();
        return files.map(|file| code(&file.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let lines = text
        .split("#[cfg(test)]\nmod tests {")
        .next()
        .unwrap()
        .lines();
    let code = lines.filter(|line| !line.trim_start().starts_with("//"));
    code.flat_map(|line| [line, "\n"]).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
    words.filter(|word| !word.is_empty())
}

/// The first name of each path that follows `crate::`.
fn imported_names(code: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for path in code.split("crate::").skip(1) {
        match path.strip_prefix('{') {
            Some(list) => {
                let items = list.split(';').next().unwrap().split(',');
                names.extend(items.filter_map(|item| words(item).next()));
            }
            None => names.extend(words(path).next()),
        }
    }
    names
}

/// The modules that cannot be put in an order in which each imports only earlier ones.
fn circular_modules(source: &Path) -> Vec<String> {
    let mut modules = BTreeMap::new();
    for file in fs::read_dir(source).unwrap() {
        let path = file.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        *modules.entry(name).or_insert_with(String::new) += &code(&path);
    }
    let root = modules.remove("lib").or(modules.remove("main")).unwrap();
    // A name that the root exports belongs to the module that it comes from.
    let mut homes = BTreeMap::from_iter(modules.keys().map(|name| (&name[..], &name[..])));
    for export in root.split("use ").skip(1) {
        let mut path = words(export.split(';').next().unwrap()).filter(|word| *word != "self");
        if let Some(module) = path.next().filter(|name| modules.contains_key(*name)) {
            path.for_each(|name| _ = homes.entry(name).or_insert(module));
        }
    }
    let mut imports = BTreeMap::<&str, BTreeSet<&str>>::new();
    for (name, code) in &modules {
        let used = imported_names(code).into_iter();
        let used = used.filter_map(|used| homes.get(used).copied());
        imports.insert(name, used.filter(|used| used != name).collect());
    }
    while let Some((&lowest, _)) =
        (imports.iter()).find(|(_, used)| used.iter().all(|used| !imports.contains_key(used)))
    {
        imports.remove(lowest);
    }
    imports.into_keys().map(str::to_owned).collect()
}

#[test]
fn no_crate_has_a_circle_of_imports() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    for suffix in ["", "-cdc", "-cli", "-macros", "-redis", "-syntax"] {
        let circular = circular_modules(&root.join(format!("cachekit{suffix}/src")));
        assert_eq!(circular, [""; 0], "in cachekit{suffix}");
    }
}

#[test]
fn a_circle_through_the_roots_exports_is_found() {
    let source = tempfile::tempdir().unwrap();
    for (name, code) in [
        ("lib.rs", "pub use a::{A, Other};"),
        ("a.rs", "use crate::b::B;"),
        ("b.rs", "use crate::{c::C, A};"),
        ("c.rs", "// Not an import: crate::a"),
    ] {
        fs::write(source.path().join(name), code).unwrap();
    }
    assert_eq!(circular_modules(source.path()), ["a", "b"]);
}

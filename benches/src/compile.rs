//! How long a crate with 200 annotated functions takes to compile, beside the `cached` crate's.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::ensure;

use crate::Options;
use crate::contest::median;

const OURS: &str = r#"#[cachekit::cached(key = "rowN:{id}", ttl = "10m")]"#;
const PEERS: &str =
    r#"#[cached::macros::concurrent_cached(redis = true, ttl_secs = 600, map_error = |_| Error)]"#;

/// Ten functions share each value type.
const FUNCTIONS_PER_TYPE: usize = 10;

pub fn run(options: &Options) -> anyhow::Result<()> {
    let functions = if options.small { 10 } else { 200 };
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let folder = repository.join("target/compile-time");
    write_workspace(&folder, &repository, functions)?;

    println!("\n### Compiling {functions} annotated functions\n");
    println!("| Command | cachekit, s | `cached`, s | Ratio |\n|---|--:|--:|--:|");
    for command in [&["check"][..], &["build"], &["build", "--release"]] {
        let mut seconds = [Vec::new(), Vec::new()];
        // Round 0 builds the dependencies.
        for round in 0..=options.rounds.min(3) {
            for (package, seconds) in ["ours", "peers"].iter().zip(&mut seconds) {
                let took = rebuild(&folder, package, command)?;
                seconds.extend((round > 0).then_some(took));
            }
        }
        let [ours, peers] = seconds.map(median);
        let command = command.join(" ");
        println!(
            "| `cargo {command}` | {ours:.2} | {peers:.2} | {:.2}x |",
            peers / ours
        );
    }
    Ok(())
}

fn write_workspace(folder: &Path, repository: &Path, functions: usize) -> anyhow::Result<()> {
    let ours = format!("cachekit.path = {:?}", repository.join("cachekit"));
    let peers = r#"cached = { version = "4.2", features = ["redis_tokio"] }"#;
    for (package, dependency, attribute) in [("ours", &*ours, OURS), ("peers", peers, PEERS)] {
        let manifest = format!(
            "[package]\nname = \"{package}\"\nedition = \"2024\"\n\
             [dependencies]\n{dependency}\nserde = {{ version = \"1\", features = [\"derive\"] }}\n"
        );
        fs::create_dir_all(folder.join(package).join("src"))?;
        fs::write(folder.join(package).join("Cargo.toml"), manifest)?;
        fs::write(
            folder.join(package).join("src/lib.rs"),
            source(attribute, functions),
        )?;
    }
    let workspace = "[workspace]\nresolver = \"3\"\nmembers = [\"ours\", \"peers\"]\n";
    fs::write(folder.join("Cargo.toml"), workspace)?;
    fs::copy(repository.join("Cargo.lock"), folder.join("Cargo.lock"))?;
    Ok(())
}

/// Each function is also boxed, or the compiler would generate no code for its future.
fn source(attribute: &str, functions: usize) -> String {
    let mut source = String::from("#[derive(Clone, Debug)] pub struct Error;\n");
    for row in 0..functions.div_ceil(FUNCTIONS_PER_TYPE) {
        source += &format!(
            "#[derive(Clone, PartialEq, serde::Serialize, serde::Deserialize)]
             pub struct Row{row} {{ id: u64, name{row}: String, cents: Option<i64> }}\n"
        );
    }
    for n in 0..functions {
        let (row, attribute) = (
            n / FUNCTIONS_PER_TYPE,
            attribute.replace('N', &n.to_string()),
        );
        source += &format!(
            "{attribute}
             async fn find{n}(id: u64) -> Result<Row{row}, Error> {{
                 Ok(Row{row} {{ id, name{row}: String::new(), cents: Some({n}) }})
             }}
             pub fn call{n}(id: u64) -> Box<dyn Future<Output = Result<Row{row}, Error>> + Send> {{
                 Box::new(find{n}(id))
             }}\n"
        );
    }
    source
}

fn rebuild(folder: &Path, package: &str, command: &[&str]) -> anyhow::Result<f64> {
    let source = fs::File::options()
        .append(true)
        .open(folder.join(package).join("src/lib.rs"))?;
    source.set_modified(std::time::SystemTime::now())?;
    let began = Instant::now();
    let status = Command::new(env!("CARGO"))
        .args(command)
        .args(["--quiet", "--package", package])
        .env("CARGO_INCREMENTAL", "0")
        .current_dir(folder)
        .status()?;
    ensure!(status.success(), "`{package}` did not compile");
    Ok(began.elapsed().as_secs_f64())
}

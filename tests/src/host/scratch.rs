//! Temporary directories that are removed even when the test process is killed.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Child;
use std::sync::LazyLock;

use tempfile::TempDir;

use super::process::spawn_shell;

/// The pause lets the servers die first.
const JANITOR: &str = r#"echo; read _; sleep 1; rm -rf "$1""#;

static ROOT: LazyLock<(PathBuf, Child)> = LazyLock::new(|| {
    // Others may pass through, since Postgres runs as another user when the tests run as root.
    let root = directory_in(&std::env::temp_dir(), 0o711).keep();
    let janitor = spawn_shell(JANITOR, root.as_os_str());
    (root, janitor)
});

/// An empty directory, removed when this is dropped or the test process dies.
#[derive(Debug)]
pub struct Scratch(TempDir);

impl Scratch {
    /// Makes the directory.
    pub fn create() -> Self {
        Self(directory_in(&ROOT.0, 0o700))
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        self.0.path()
    }
}

fn directory_in(parent: &Path, mode: u32) -> TempDir {
    let directory = TempDir::with_prefix_in("cachekit-", parent).expect("a temporary directory");
    std::fs::set_permissions(&directory, Permissions::from_mode(mode)).expect("we own it");
    directory
}

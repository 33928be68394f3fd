//! Data directories made once per build directory and then copied, which is much quicker.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::process::Command;

use crate::host::output_of;

/// Fills `data` with what `initialise`, a command that creates it, made the first time.
pub(super) async fn create_data_directory(data: &Path, server: &Path, mut initialise: Command) {
    let mut identity = DefaultHasher::new();
    let installed = server.metadata().and_then(|file| file.modified()).ok();
    (server, installed, nix::unistd::geteuid()).hash(&mut identity);
    let template = std::env::current_exe()
        .expect("the test has a path")
        .with_file_name(format!("data-template-{:016x}", identity.finish()));
    let data = data.to_owned();
    let work = tokio::task::spawn_blocking(move || {
        let lock = File::create(template.with_extension("lock")).expect("a lock file");
        lock.lock().expect("the lock is granted");
        if template.exists() {
            drop(lock);
            return copy(&template, &data);
        }
        output_of(&mut initialise);
        let partial = template.with_extension("partial");
        let _ = std::fs::remove_dir_all(&partial);
        copy(&data, &partial);
        std::fs::rename(partial, template).expect("the template is put in place");
    });
    work.await.expect("the data directory is created");
}

fn copy(from: &Path, to: &Path) {
    output_of(Command::new("cp").arg("-Rp").args([from, to]));
}

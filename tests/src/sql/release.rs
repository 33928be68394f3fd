//! Database releases besides the system's own. They are large, so only ignored tests use them.

use std::path::PathBuf;

/// The `bin` directory of a release that tests/scripts/servers.sh installs, such as `mysql-8.4`.
pub(super) fn programs_of(release: &str) -> PathBuf {
    // Under root, Postgres runs as another user, who cannot enter root's home.
    let cache = match nix::unistd::geteuid().is_root() {
        true => PathBuf::from("/var/cache"),
        false => std::env::home_dir().unwrap_or_default().join(".cache"),
    };
    let chosen = std::env::var_os("CACHEKIT_TEST_SERVERS").map(PathBuf::from);
    let servers = chosen.unwrap_or(cache.join("cachekit-tests"));
    let programs = servers.join(release).join("bin");
    assert!(
        programs.is_dir(),
        "{release} is missing: `tests/run setup --ignored` installs it with micromamba"
    );
    programs
}

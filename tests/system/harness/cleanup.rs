//! Servers do not outlive a test that is killed.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use cachekit_tests::host::Process;
use cachekit_tests::{PATIENCE, Postgres, Redis, eventually};

/// Runs again in a child, which starts the servers and is killed.
#[tokio::test]
async fn servers_and_their_files_go_when_the_test_process_is_killed() {
    const VICTIM: &str = "CACHEKIT_TEST_VICTIM";
    if std::env::var_os(VICTIM).is_some() {
        let (redis, postgres) = (Redis::start().await, Postgres::start().await);
        let redis_id: u32 = redis.info("process_id").await.unwrap();
        let backend = sqlx::query_scalar::<_, i32>("SELECT pg_backend_pid()");
        let mut connection = postgres.connection().await;
        let backend_id = backend.fetch_one(&mut connection).await.unwrap();
        redis.freeze();
        // A dead process has no working directory, even before it is reaped.
        let socket = redis.socket_path();
        println!(
            "\nholding /proc/{redis_id}/cwd /proc/{backend_id}/cwd {}",
            socket.display()
        );
        return tokio::time::sleep(PATIENCE).await;
    }

    let mut again = Command::new(std::env::current_exe().unwrap());
    again
        .args(["harness::cleanup::", "--nocapture"])
        .env(VICTIM, "1")
        .stdout(Stdio::piped());
    let mut victim = Process::spawn(&mut again);
    let mut lines = BufReader::new(victim.child().stdout.take().unwrap()).lines();
    let held = lines
        .find_map(|line| Some(line.ok()?.strip_prefix("holding ")?.to_owned()))
        .unwrap();
    let traces: Vec<_> = held.splitn(3, ' ').map(Path::new).collect();
    let is_there = |trace: &&Path| trace.read_link().is_ok() || trace.exists();
    assert!(traces.iter().any(is_there));
    drop(victim);
    eventually("nothing is left", || async { !traces.iter().any(is_there) }).await;
}

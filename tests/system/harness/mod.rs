//! The harness's servers and faults do what other tests take them to do.

mod cleanup;
mod topologies;

use std::time::{Duration, Instant};

use cachekit_tests::{MySql, Postgres, Proxy, Redis, eventually};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

async fn connect(port: u16) -> TcpStream {
    TcpStream::connect(("127.0.0.1", port)).await.unwrap()
}

async fn ping(stream: &mut TcpStream) -> std::io::Result<()> {
    stream.write_all(b"PING\r\n").await?;
    stream
        .read_exact(&mut [0; b"+PONG\r\n".len()])
        .await
        .map(drop)
}

async fn is_silent(stream: &mut TcpStream) -> bool {
    tokio::time::timeout(Duration::from_millis(100), ping(stream))
        .await
        .is_err()
}

#[tokio::test]
async fn redis_restarts_from_its_snapshot_or_empty() {
    let redis = Redis::builder().password("secret").start().await;
    redis.run(&["SET", "key", "old"]).await;
    redis.snapshot().await;
    redis.run(&["SET", "key", "new"]).await;
    redis.restart_from_snapshot().await;
    assert_eq!(redis.query::<String>(&["GET", "key"]).await, "old");
    redis.restart().await;
    assert_eq!(redis.query::<u64>(&["DBSIZE"]).await, 0);
}

#[tokio::test]
async fn a_frozen_redis_is_silent_until_thawed() {
    let redis = Redis::start().await;
    redis.freeze();
    assert!(is_silent(&mut connect(redis.port()).await).await);
    redis.thaw();
    ping(&mut connect(redis.port()).await).await.unwrap();
}

#[tokio::test]
async fn postgres_keeps_its_data_across_a_crash() {
    let postgres = Postgres::start().await;
    postgres.execute("CREATE TABLE kept (id int)").await;
    postgres.restart().await;
    postgres.execute("SELECT FROM kept").await;
    let pool = postgres.fresh_pool().await;
    let level: String = sqlx::query_scalar("SHOW wal_level")
        .fetch_one(&pool)
        .await
        .unwrap();
    assert_eq!(level, "logical");
}

#[tokio::test]
async fn mariadb_keeps_its_data_across_a_crash() {
    let mysql = MySql::start().await;
    mysql.execute("CREATE TABLE test.kept (id int)").await;
    mysql.restart().await;
    mysql.execute("SELECT * FROM test.kept").await;
    let pool = mysql.fresh_pool().await;
    let format = sqlx::query_scalar::<_, String>("SELECT @@binlog_format").fetch_one(&pool);
    assert_eq!(format.await.unwrap(), "ROW");
}

#[tokio::test]
async fn a_cut_link_delivers_late_what_was_sent() {
    let redis = Redis::start().await;
    let link = Proxy::to(redis.port());
    let mut stream = connect(link.port()).await;
    link.cut();
    stream.write_all(b"SET key value\r\n").await.unwrap();
    assert!(is_silent(&mut stream).await);
    assert_eq!(redis.query::<u64>(&["DBSIZE"]).await, 0);
    link.heal();
    eventually("the command arrives", || async {
        redis.query::<u64>(&["DBSIZE"]).await == 1
    })
    .await;
}

#[tokio::test]
async fn forgotten_and_closed_connections_stay_dead_while_new_ones_work() {
    let redis = Redis::start().await;
    let link = Proxy::to(redis.port());
    let mut old = connect(link.port()).await;
    ping(&mut old).await.unwrap();
    link.forget_connections();
    assert!(is_silent(&mut old).await);
    link.refuse();
    assert!(ping(&mut old).await.is_err());
    assert!(ping(&mut connect(link.port()).await).await.is_err());
    link.heal();
    ping(&mut connect(link.port()).await).await.unwrap();
    eventually("closed connections are let go", || async {
        link.open_connections() == 0
    })
    .await;
}

#[tokio::test]
async fn a_delayed_link_is_never_quicker_than_its_delay() {
    let redis = Redis::start().await;
    let link = Proxy::to(redis.port());
    link.delay(Duration::from_millis(1));
    let mut stream = connect(link.port()).await;
    let mut round_trips = Vec::new();
    for _ in 0..101 {
        let start = Instant::now();
        ping(&mut stream).await.unwrap();
        round_trips.push(start.elapsed());
    }
    round_trips.sort();
    println!(
        "shortest {:?}, median {:?}",
        round_trips[0], round_trips[50]
    );
    assert!(round_trips[0] >= Duration::from_millis(1));
}

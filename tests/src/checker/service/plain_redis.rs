//! The controls' Redis client: it times out, reconnects and treats every error as a miss.

use std::time::Duration;

use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::{Client, Cmd, ErrorKind, FromRedisValue, RedisResult, ServerErrorKind};

const TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone)]
enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

pub struct PlainRedis {
    url: String,
    connection: Mutex<Option<Connection>>,
    connecting: tokio::sync::Mutex<()>,
}

impl PlainRedis {
    pub fn new(url: &str) -> Self {
        Self {
            url: url.into(),
            connection: Mutex::default(),
            connecting: Default::default(),
        }
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Option<T> {
        let attempt = async {
            match self.connection().await? {
                Connection::Single(mut connection) => command.query_async(&mut connection).await,
                Connection::Cluster(mut connection) => command.query_async(&mut connection).await,
            }
        };
        let is_demoted = |kind| kind == ErrorKind::Server(ServerErrorKind::ReadOnly);
        match tokio::time::timeout(TIMEOUT, attempt).await {
            Ok(Ok(reply)) => return Some(reply),
            Ok(Err(error)) if !error.is_io_error() && !is_demoted(error.kind()) => {}
            _ => *self.connection.lock() = None,
        }
        None
    }

    async fn connection(&self) -> RedisResult<Connection> {
        let current = || self.connection.lock().clone();
        if let Some(connection) = current() {
            return Ok(connection);
        }
        let _one_at_a_time = self.connecting.lock().await;
        if let Some(connection) = current() {
            return Ok(connection);
        }
        let connection = Box::pin(self.connect()).await?;
        Ok(self.connection.lock().insert(connection).clone())
    }

    async fn connect(&self) -> RedisResult<Connection> {
        let open = async |address: &str| {
            Client::open(format!("redis://{address}"))?
                .get_multiplexed_async_connection()
                .await
        };
        let (scheme, rest) = self.url.split_once("://").expect("the URL has a scheme");
        Ok(match scheme {
            "redis+cluster" => {
                let nodes = rest.split(',').map(|address| format!("redis://{address}"));
                Connection::Cluster(ClusterClient::new(nodes)?.get_async_connection().await?)
            }
            "redis+sentinel" => {
                let (sentinels, service) = rest.split_once('/').expect("the URL has a service");
                let mut sentinel = open(sentinels.split(',').next().unwrap_or(sentinels)).await?;
                let (host, port): (String, u16) = redis::cmd("SENTINEL")
                    .arg(&["GET-MASTER-ADDR-BY-NAME", service])
                    .query_async(&mut sentinel)
                    .await?;
                Connection::Single(open(&format!("{host}:{port}")).await?)
            }
            _ => Connection::Single(open(rest).await?),
        })
    }
}

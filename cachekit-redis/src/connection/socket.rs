//! Dials one server and logs in.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use cachekit::backend::{BackendError, BackendErrorKind};
use futures_util::future::{BoxFuture, select_all, select_ok};
use futures_util::{FutureExt, TryFutureExt};
use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, FromRedisValue, Pipeline, ProtocolVersion, PushInfo,
    RedisConnectionInfo, RedisResult,
};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::net::{TcpStream, lookup_host};

use super::Connector;
use super::timeout::within;
use super::traffic::Traffic;
use crate::config::credentials::Credentials;
use crate::config::{Address, Config};
use crate::error::explain;

const KEEPALIVE: Duration = Duration::from_secs(15);
/// How long one of several addresses has before the next is tried as well.
pub(crate) const HEAD_START: Duration = Duration::from_millis(100);
/// TCP repeats an unanswered dial only after a second. That is too late: when a partition heals,
/// this instance's evictions must land before other instances trust Redis again.
const REDIAL: Duration = Duration::from_millis(250);
const DIAL_ROUNDS: u32 = 8;
/// The redis crate's own buffer takes several system calls to read one batch.
const READ_BUFFER: usize = 64 * 1024;
/// The kernel would buffer megabytes, and [`Traffic`] cannot see those leave.
#[cfg(target_os = "linux")]
const UNSENT_BYTES: u32 = 256 * 1024;

/// A socket that has logged in, and the future that moves its bytes.
pub(crate) struct Socket {
    pub address: Address,
    pub connection: MultiplexedConnection,
    /// Nothing is sent or received unless this is polled. It ends when the connection does.
    pub driver: BoxFuture<'static, ()>,
    pub traffic: Traffic,
    timeout: Duration,
}

impl Socket {
    /// Connects to a server that holds entries.
    pub async fn to_server(
        connector: &Arc<Connector>,
        address: &Address,
    ) -> Result<Self, BackendError> {
        let provider = "the provider of Redis credentials";
        let login = within(
            connector.config.connection_timeout,
            None,
            provider,
            connector.config.login.current(),
        )
        .await?;
        Self::open(
            connector,
            address,
            login.as_ref(),
            connector.config.database,
        )
        .await
    }

    pub async fn open(
        connector: &Arc<Connector>,
        address: &Address,
        credentials: Option<&Credentials>,
        database: u32,
    ) -> Result<Self, BackendError> {
        let mut info = RedisConnectionInfo::default()
            .set_protocol(ProtocolVersion::RESP3)
            .set_db(database.into())
            .set_skip_set_lib_name();
        if let Some(credentials) = credentials {
            info = info
                .set_username(&credentials.username)
                .set_password(&credentials.password);
        }
        let listener = Arc::clone(connector);
        let config = AsyncConnectionConfig::new()
            .set_response_timeout(None)
            .set_pipeline_buffer_size(1024)
            .set_push_sender(move |push: PushInfo| {
                listener.tracking.deliver(&push);
                Ok::<(), ()>(())
            });
        let timeout = connector.config.connection_timeout;
        let traffic = Traffic::new();
        let connecting = connect(&connector.config, address, &traffic, &info, config);
        let connecting = connecting.map_err(|error| explain(address, &error));
        let (connection, driver) = within(timeout, None, address, connecting).await?;
        Ok(Self {
            address: address.clone(),
            connection,
            driver,
            traffic,
            timeout,
        })
    }

    /// Sends `request`, and polls the driver until the reply comes.
    pub async fn ask<T: FromRedisValue>(&mut self, request: &Pipeline) -> Result<T, BackendError> {
        let address = &self.address;
        let exchange = async {
            tokio::select! {
                biased;
                answer = query(&mut self.connection, address, request) => answer,
                () = &mut self.driver => {
                    self.driver = std::future::ready(()).boxed();
                    Err(closed(address))
                }
            }
        };
        within(self.timeout, None, address, exchange).await
    }
}

/// Sends `request`, and explains the first of its commands that fails.
pub(crate) async fn query<T: FromRedisValue>(
    connection: &mut MultiplexedConnection,
    address: &Address,
    request: &Pipeline,
) -> Result<T, BackendError> {
    request.query_async(connection).await.map_err(|error| {
        let refusals = error.clone().into_server_errors();
        let first = refusals.and_then(|all| Some(all.first()?.1.clone().into()));
        explain(address, &first.unwrap_or(error))
    })
}

pub(crate) fn closed(address: &Address) -> BackendError {
    let message = format!("{address} closed the connection");
    BackendError::new(BackendErrorKind::Unreachable, message)
}

type Connected = (MultiplexedConnection, BoxFuture<'static, ()>);

async fn connect(
    settings: &Config,
    address: &Address,
    traffic: &Traffic,
    info: &RedisConnectionInfo,
    config: AsyncConnectionConfig,
) -> RedisResult<Connected> {
    match address {
        Address::Tcp { host, port } => {
            let stream = traffic.observe(dial(host, *port).await?);
            match &settings.tls {
                Some(tls) => log_in(tls.secure(host, stream).await?, info, config).await,
                None => log_in(stream, info, config).await,
            }
        }
        #[cfg(unix)]
        Address::Unix(path) => {
            let stream = tokio::net::UnixStream::connect(path).await?;
            log_in(traffic.observe(stream), info, config).await
        }
        #[cfg(not(unix))]
        Address::Unix(_) => Err(io::Error::other("this system has no Unix sockets").into()),
    }
}

/// Resolves `host` anew each time, since managed services fail over by changing its address.
async fn dial(host: &str, port: u16) -> io::Result<TcpStream> {
    let ips: Vec<_> = lookup_host((host, port)).await?.collect();
    if ips.is_empty() {
        return Err(io::Error::other("the host has no IP address"));
    }
    let any_ip = || {
        let places = (0..).zip(&ips);
        select_ok(places.map(|(place, ip)| after(HEAD_START * place, TcpStream::connect(*ip))))
    };
    let rounds = (0..DIAL_ROUNDS).map(|round| after(REDIAL * round, any_ip()));
    let (stream, _) = select_all(rounds).await.0?;
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    #[cfg(target_os = "linux")]
    let _ = SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_BYTES);
    Ok(stream)
}

fn after<'a, F: Future + Send + 'a>(delay: Duration, attempt: F) -> BoxFuture<'a, F::Output> {
    Box::pin(async move {
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        attempt.await
    })
}

async fn log_in(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    info: &RedisConnectionInfo,
    config: AsyncConnectionConfig,
) -> RedisResult<Connected> {
    let stream = BufReader::with_capacity(READ_BUFFER, stream);
    let (connection, driver) = MultiplexedConnection::new_with_config(info, stream, config).await?;
    Ok((connection, driver.boxed()))
}

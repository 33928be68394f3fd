//! A [`Link`] in the shape that the redis crate's cluster connection routes over.
//!
//! The crate's own connections would relay pushes out of order with replies, and would not say
//! which server answered a read.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use cachekit::backend::{BackendError, Reading};
use futures_util::FutureExt;
use parking_lot::Mutex;
use redis::aio::ConnectionLike;
use redis::cluster_async::Connect;
use redis::{
    Arg, AsyncConnectionConfig, Cmd, ConnectionAddr, IntoConnectionInfo, Pipeline, RedisFuture,
    RedisResult, Value,
};
use tokio::task::AbortHandle;

use crate::builder::Shared;
use crate::error::unexpected_reply;
use crate::link::Link;
use crate::server::bytes_of;
use crate::url::Address;

/// [`Connect`] has no `self`, so a dialler's name travels to it as the cluster's user name.
static DIALLERS: Mutex<BTreeMap<String, Weak<Dialler>>> = Mutex::new(BTreeMap::new());

/// Opens the links of one cluster connection.
pub(super) struct Dialler {
    name: String,
    shared: Arc<Shared>,
    reached: Mutex<Vec<Address>>,
    last_failure: Mutex<Option<(Address, BackendError)>>,
}

impl Dialler {
    pub fn register(shared: &Arc<Shared>) -> Arc<Self> {
        static REGISTERED: AtomicU64 = AtomicU64::new(0);
        let name = REGISTERED.fetch_add(1, Ordering::Relaxed).to_string();
        let dialler = Arc::new(Self {
            name: name.clone(),
            shared: Arc::clone(shared),
            reached: Mutex::default(),
            last_failure: Mutex::default(),
        });
        DIALLERS.lock().insert(name, Arc::downgrade(&dialler));
        dialler
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn reached(&self) -> Vec<Address> {
        self.reached.lock().clone()
    }

    /// Why a node could not be dialled, unless it has been since.
    pub fn last_failure(&self) -> Option<BackendError> {
        self.last_failure.lock().clone().map(|(_, error)| error)
    }

    async fn dial(&self, address: Address) -> RedisResult<Node> {
        let opened = Link::open(&self.shared, &address).await;
        let mut reached = self.reached.lock();
        let mut last_failure = self.last_failure.lock();
        reached.retain(|other| *other != address);
        match opened {
            Ok((link, supervisor)) => {
                last_failure.take_if(|(failed, _)| *failed == address);
                reached.push(address);
                Ok(Node {
                    link,
                    shared: Arc::clone(&self.shared),
                    _supervisor: Arc::new(AbortOnDrop(tokio::spawn(supervisor).abort_handle())),
                    asking: false,
                })
            }
            Err(error) => {
                *last_failure = Some((address, error.clone()));
                Err(io::Error::new(io::ErrorKind::ConnectionRefused, error).into())
            }
        }
    }
}

impl Drop for Dialler {
    fn drop(&mut self) {
        DIALLERS.lock().remove(&self.name);
    }
}

#[derive(Clone)]
pub(super) struct Node {
    link: Arc<Link>,
    shared: Arc<Shared>,
    _supervisor: Arc<AbortOnDrop>,
    /// The crate sends `ASKING` and awaits it, so another caller's command could use it up. It is
    /// held back here, on that request's own clone, and sent together with the command.
    asking: bool,
}

struct AbortOnDrop(AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Node {
    async fn request(&mut self, command: &Cmd) -> RedisResult<Value> {
        let asking = std::mem::take(&mut self.asking);
        let reply = match command.args_iter().next() {
            Some(Arg::Simple(b"ASKING")) => {
                self.asking = true;
                Value::Okay
            }
            Some(Arg::Simple(b"MGET")) => match self.link.read(command, asking).await? {
                Value::Array(mut found) => {
                    let origin = [self.link.era(), self.link.now()];
                    found.extend(origin.map(|number| Value::Int(number.cast_signed())));
                    Value::Array(found)
                }
                refusal => refusal,
            },
            _ => self.link.send(command, asking).await?,
        };
        // A slot has a new home, which knows nothing of what was read at its old one.
        if matches!(&reply, Value::ServerError(error) if error.code() == "MOVED") {
            self.shared.tracking.reset();
        }
        Ok(reply)
    }
}

/// Unpacks a [`Node`]'s reply to an `MGET` of one key.
pub(super) fn reading(reply: Value) -> RedisResult<Reading> {
    let Value::Array(parts) = reply.extract_error()? else {
        return Err(unexpected_reply());
    };
    let Ok([found, Value::Int(era), Value::Int(now)]) = <[Value; 3]>::try_from(parts) else {
        return Err(unexpected_reply());
    };
    Ok(Reading {
        bytes: bytes_of(found),
        era: era.cast_unsigned(),
        now: now.cast_unsigned(),
    })
}

impl Connect for Node {
    fn connect_with_config<'a, T>(info: T, _: AsyncConnectionConfig) -> RedisFuture<'a, Self>
    where
        T: IntoConnectionInfo + Send + 'a,
    {
        Box::pin(async move {
            let info = info.into_connection_info()?;
            let name = info.redis_settings().username().unwrap_or_default();
            let dialler = DIALLERS.lock().get(name).and_then(Weak::upgrade);
            let (Some(dialler), ConnectionAddr::Tcp(host, port)) = (dialler, info.addr()) else {
                return Err(io::Error::from(io::ErrorKind::NotConnected).into());
            };
            let (host, port) = (host.clone(), *port);
            dialler.dial(Address::Tcp { host, port }).await
        })
    }
}

impl ConnectionLike for Node {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        self.request(command).boxed()
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        _: &'a Pipeline,
        _: usize,
        _: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        let refusal = (redis::ErrorKind::Client, "a cache routes no pipelines");
        std::future::ready(Err(refusal.into())).boxed()
    }

    fn get_db(&self) -> i64 {
        0
    }
}

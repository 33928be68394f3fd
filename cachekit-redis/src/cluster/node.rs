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
    /// How the latest attempt on each node ended.
    outcomes: Mutex<BTreeMap<Address, Result<(), BackendError>>>,
}

impl Dialler {
    pub fn register(shared: &Arc<Shared>) -> Arc<Self> {
        static REGISTERED: AtomicU64 = AtomicU64::new(0);
        let name = REGISTERED.fetch_add(1, Ordering::Relaxed).to_string();
        let dialler = Arc::new(Self {
            name: name.clone(),
            shared: Arc::clone(shared),
            outcomes: Mutex::default(),
        });
        DIALLERS.lock().insert(name, Arc::downgrade(&dialler));
        dialler
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn outcomes(&self) -> BTreeMap<Address, Result<(), BackendError>> {
        self.outcomes.lock().clone()
    }

    async fn dial(&self, address: Address) -> RedisResult<Node> {
        let opened = Link::open(&self.shared, &address).await;
        let outcome = opened.as_ref().map(drop).map_err(Clone::clone);
        self.outcomes.lock().insert(address, outcome);
        let (link, supervisor) =
            opened.map_err(|error| io::Error::new(io::ErrorKind::ConnectionRefused, error))?;
        Ok(Node {
            link,
            shared: Arc::clone(&self.shared),
            _supervisor: Arc::new(AbortOnDrop(tokio::spawn(supervisor).abort_handle())),
            asking: false,
        })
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
            // A node that is still importing a slot may not be listed as a primary yet.
            Some(Arg::Simple(b"EVALSHA" | b"EVAL")) if !asking => {
                sign(self.link.send(command, asking).await?, &self.link.address)
            }
            _ => self.link.send(command, asking).await?,
        };
        // A slot has a new home, which knows nothing of what was read at its old one.
        if matches!(&reply, Value::ServerError(error) if error.code() == "MOVED") {
            self.shared.tracking.reset();
        }
        Ok(reply)
    }
}

/// Adds to a script's reply the address of the node that ran it.
fn sign(reply: Value, node: &Address) -> Value {
    match (&reply, node) {
        (Value::BulkString(_), Address::Tcp { host, port }) => {
            let (host, port) = (
                Value::SimpleString(host.clone()),
                Value::Int((*port).into()),
            );
            Value::Array(vec![host, port, reply])
        }
        _ => reply,
    }
}

/// Undoes [`sign`].
pub(super) fn signed(mut reply: Value) -> (Value, Option<Address>) {
    if let Value::Array(parts) = &mut reply
        && let [Value::SimpleString(host), Value::Int(port), inner] = &mut parts[..]
        && let Ok(port) = u16::try_from(*port)
    {
        let host = std::mem::take(host);
        let inner = std::mem::replace(inner, Value::Nil);
        return (inner, Some(Address::Tcp { host, port }));
    }
    (reply, None)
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

//! Errors, and what a server's refusals mean to a cache.

use std::fmt::Display;
use std::sync::Arc;

use cachekit::backend::{BackendError, BackendErrorKind as Kind};

const MISSING_COMMAND: [&str; 2] = ["unknown command", "unsupported command"];

/// Why a [`RedisBackend`](crate::RedisBackend) could not be opened. It never repeats the URL,
/// which may hold a password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// The URL is not one of the forms that [`RedisBackend::open`](crate::RedisBackend::open) lists.
    #[error("bad Redis URL: {0}")]
    Url(&'static str),
    /// A certificate, a key or a server name cannot be used.
    #[error("bad TLS settings for Redis: {0}")]
    Tls(String),
    /// A builder's setting is out of range, or does not go with the URL.
    #[error("bad setting for Redis: {0}")]
    Setting(&'static str),
}

/// A request that failed.
#[derive(Clone)]
pub(crate) enum Failure {
    /// The server answered with an error, and the connection still works.
    Refused(Refusal, BackendError),
    /// The connection has ended, and a new one may do better.
    Ended(BackendError),
    /// Trying again would not help.
    Final(BackendError),
}

impl From<Failure> for BackendError {
    fn from(failure: Failure) -> Self {
        let (Failure::Refused(_, cause) | Failure::Ended(cause) | Failure::Final(cause)) = failure;
        cause
    }
}

/// The text of a server's error reply, without the arguments that it may echo.
#[derive(Clone, Debug)]
pub(crate) struct Refusal(Arc<str>);

impl Refusal {
    pub fn new(text: &[u8]) -> Self {
        let text = String::from_utf8_lossy(text);
        let text = text.split(", with args").next().unwrap_or_default();
        Self(text.replace(char::is_control, " ").into())
    }

    /// Its first word, and the rest.
    pub fn code_and_detail(&self) -> (&str, &str) {
        self.0.split_once(' ').unwrap_or((&self.0, ""))
    }

    /// Redis 6.2 wraps the code of an error that a script met in the text of a plain `ERR`.
    pub fn mentions(&self, codes: &[&str]) -> bool {
        let (("ERR", text) | (text, _)) = self.code_and_detail();
        codes.iter().any(|code| text.contains(code))
    }

    /// Whether only a new connection can help: to another primary, or with newer credentials.
    pub fn ends_the_connection(&self) -> bool {
        self.mentions(&["READONLY", "NOAUTH", "WRONGPASS"])
    }

    /// Whether the command's keys were in different slots.
    pub fn is_about_slots(&self) -> bool {
        self.mentions(&["CROSSSLOT", "same slot"])
    }

    /// Whether the script must be sent with its source.
    pub fn is_for_lack_of_script(&self) -> bool {
        self.mentions(&["NOSCRIPT"])
    }

    pub fn explain(&self, server: impl Display) -> BackendError {
        let (kind, cause) = if self.mentions(&["NOAUTH"]) {
            (Kind::Authentication, "needs a password")
        } else if self.mentions(&["WRONGPASS"]) {
            (Kind::Authentication, "refused the user name or password")
        } else if self.mentions(&["NOPERM", "ACL failure", "user executing the script"]) {
            let cause = "denies this user an ACL permission (docs/redis.md lists the commands, \
                         and the key pattern must cover the namespace)";
            (Kind::Permission, cause)
        } else if self.mentions(&["READONLY", "NOREPLICAS", "MISCONF"]) {
            (Kind::ReadOnly, "is read-only")
        } else if self.mentions(&["LOADING", "BUSY", "MASTERDOWN", "CLUSTERDOWN"]) {
            (Kind::Unreachable, "is not ready")
        } else if self.lacks_scripts() {
            (Kind::Other, "does not run Lua scripts, which a cache needs")
        } else if self.mentions(&MISSING_COMMAND) {
            (Kind::Other, "lacks a command that a cache needs")
        } else {
            (Kind::Other, "failed")
        };
        BackendError::new(kind, format_args!("{server} {cause}: {}", self.0))
    }

    /// Whether no script would run now, whatever it did.
    pub fn stops_scripts(&self) -> bool {
        self.lacks_scripts() || self.mentions(&["LOADING", "BUSY"]) || self.0.contains("'eval'")
    }

    fn lacks_scripts(&self) -> bool {
        self.mentions(&["scripting support disabled"])
            || (self.mentions(&MISSING_COMMAND) && self.mentions(&["EVAL", "eval"]))
    }

    pub fn failure(&self, server: impl Display) -> Failure {
        Failure::Refused(self.clone(), self.explain(server))
    }
}

pub(crate) fn unreachable(server: impl Display, error: &std::io::Error) -> BackendError {
    let (kind, cause) = match error.kind() {
        std::io::ErrorKind::TimedOut => (Kind::Timeout, "did not answer in time"),
        _ => (Kind::Unreachable, "cannot be reached"),
    };
    BackendError::new(kind, format_args!("{server} {cause}: {error}"))
}

pub(crate) fn closed(server: impl Display) -> BackendError {
    let message = format_args!("{server} closed the connection");
    BackendError::new(Kind::Unreachable, message)
}

pub(crate) fn not_redis(server: impl Display) -> BackendError {
    let message = format_args!("{server} does not answer in the Redis protocol");
    BackendError::new(Kind::Other, message)
}

pub(crate) fn unexpected_reply(server: impl Display) -> BackendError {
    let message = format_args!("{server} sent a reply of an unexpected shape");
    BackendError::new(Kind::Unreachable, message)
}

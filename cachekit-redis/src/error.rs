//! Errors, and what the redis crate's errors mean to a cache.

use std::fmt::Display;

use cachekit::backend::{BackendError, BackendErrorKind as Kind};
use redis::{ErrorKind, RedisError};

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
pub(crate) enum Failure {
    /// Another connection would do no better.
    Final(BackendError),
    /// The connection is of no more use, and a new one may be.
    Reconnect(BackendError),
}

impl Failure {
    pub fn new(server: impl Display, error: &RedisError) -> Self {
        let explained = explain(server, error);
        let moved_on = error.is_io_error()
            || error.kind() == ErrorKind::Parse
            || explained.kind() == Kind::Authentication
            || mentions(error, &["READONLY"]);
        if moved_on {
            Self::Reconnect(explained)
        } else {
            Self::Final(explained)
        }
    }

    pub fn into_cause(self) -> BackendError {
        let (Self::Final(cause) | Self::Reconnect(cause)) = self;
        cause
    }
}

/// Names the cause of `error`, without the arguments that a server may echo.
pub(crate) fn explain(server: impl Display, error: &RedisError) -> BackendError {
    let (kind, cause) = if error.kind() == ErrorKind::Parse {
        let message = format!("{server} does not answer in the Redis protocol");
        return BackendError::new(Kind::Other, message);
    } else if error.kind() == ErrorKind::RESP3NotSupported {
        (Kind::Other, "is older than Redis 6.2")
    } else if error.is_timeout() {
        (Kind::Timeout, "did not answer in time")
    } else if mentions(error, &["NOAUTH"]) {
        (Kind::Authentication, "needs a password")
    } else if error.kind() == ErrorKind::AuthenticationFailed || mentions(error, &["WRONGPASS"]) {
        (Kind::Authentication, "refused the user name or password")
    } else if mentions(
        error,
        &["NOPERM", "ACL failure", "user executing the script"],
    ) {
        (Kind::Permission, "denies this user an ACL permission")
    } else if mentions(error, &["READONLY", "NOREPLICAS", "MISCONF"]) {
        (Kind::ReadOnly, "is read-only")
    } else if mentions(error, &["LOADING", "MASTERDOWN", "CLUSTERDOWN"]) {
        (Kind::Unreachable, "is not ready")
    } else if error.is_io_error() || error.kind() == ErrorKind::ClusterConnectionNotFound {
        (Kind::Unreachable, "cannot be reached")
    } else {
        (Kind::Other, "failed")
    };
    let text = error.to_string();
    let text = text.split(", with args").next().unwrap_or_default();
    let text = text.replace(char::is_control, " ");
    BackendError::new(kind, format_args!("{server} {cause}: {text}"))
}

/// Redis 6.2 wraps the code of an error that a script met in the text of a plain `ERR`.
pub(crate) fn mentions(error: &RedisError, codes: &[&str]) -> bool {
    let text = match error.code() {
        Some("ERR") | None => error.detail(),
        code => code,
    };
    text.is_some_and(|text| codes.iter().any(|code| text.contains(code)))
}

/// An I/O error, since the connection must be replaced.
pub(crate) fn unexpected_reply() -> RedisError {
    std::io::Error::other("a reply had an unexpected shape").into()
}

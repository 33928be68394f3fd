//! Why a backend could not answer.

use std::fmt;
use std::sync::Arc;

/// A backend's failure. Cached functions never see one; [`Cache::ping`] and
/// [`Cache::try_evict`] return it.
///
/// [`Cache::ping`]: crate::Cache::ping
/// [`Cache::try_evict`]: crate::Cache::try_evict
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct BackendError {
    kind: BackendErrorKind,
    message: Arc<str>,
}

/// The cause of a [`BackendError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BackendErrorKind {
    /// No connection could be made, or it was lost.
    Unreachable,
    /// The server did not answer in time.
    Timeout,
    /// The server refused the user name or the password.
    Authentication,
    /// The user may not run a command, or touch a key, that the cache needs.
    Permission,
    /// The server takes no writes.
    ReadOnly,
    /// Anything else: the message says what.
    Other,
}

impl BackendError {
    /// An error whose `message` names the cause. It is logged, so keep secrets out of it.
    pub fn new(kind: BackendErrorKind, message: impl fmt::Display) -> Self {
        Self {
            kind,
            message: message.to_string().into(),
        }
    }

    /// The cause, for a program to act on.
    pub fn kind(&self) -> BackendErrorKind {
        self.kind
    }
}

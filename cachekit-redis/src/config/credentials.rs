//! Who the backend logs in as.

use std::error::Error;
use std::fmt;

use cachekit::backend::{BackendError, BackendErrorKind};
use futures_util::future::BoxFuture;

/// A user name and a password. `Debug` shows neither: some tools take the lone name in
/// `redis://name@host` for a password.
#[derive(Clone, PartialEq, Eq)]
pub struct Credentials {
    pub(crate) username: String,
    pub(crate) password: String,
}

impl Credentials {
    /// The credentials of an ACL user.
    pub fn new(username: impl Into<String>, password: impl Into<String>) -> Self {
        Self {
            username: username.into(),
            password: password.into(),
        }
    }

    /// The password of the `default` user, as `requirepass` sets it.
    pub fn password(password: impl Into<String>) -> Self {
        Self::new("default", password)
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

pub(crate) type ProviderError = Box<dyn Error + Send + Sync>;
type Provider = dyn Fn() -> BoxFuture<'static, Result<Credentials, ProviderError>> + Send + Sync;

/// Where each new connection gets its credentials.
pub(crate) enum Login {
    Fixed(Option<Credentials>),
    Provided(Box<Provider>),
}

impl Login {
    pub async fn current(&self) -> Result<Option<Credentials>, BackendError> {
        match self {
            Self::Fixed(credentials) => Ok(credentials.clone()),
            Self::Provided(provider) => provider().await.map(Some).map_err(|error| {
                let message = format!("the provider of Redis credentials failed: {error}");
                BackendError::new(BackendErrorKind::Authentication, message)
            }),
        }
    }
}

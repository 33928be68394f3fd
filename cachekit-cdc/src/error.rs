//! Why change data capture could not start or go on.

use std::fmt;

use cachekit::backend::{BackendError, BackendErrorKind};

/// A failure of change data capture. No message holds a password or a row's values.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The database URL cannot be used.
    #[error("the database URL cannot be used: {0}")]
    Url(String),
    /// The server's settings, the user's privileges or the tables do not allow it.
    #[error("the database is not ready for change data capture:{}", List(.0))]
    Setup(Vec<Problem>),
    /// The database refused the login or a statement, and would refuse it again.
    #[error("the database refused: {0}")]
    Refused(String),
    /// The database could not be reached, or failed in a way that may pass.
    #[error("the database is unavailable: {0}")]
    Unavailable(String),
    /// The cache's backend failed.
    #[error("the cache is unavailable: {0}")]
    Cache(BackendError),
}

impl Error {
    pub(crate) fn unavailable(cause: impl fmt::Display) -> Self {
        Self::Unavailable(cause.to_string())
    }

    pub(crate) fn unless_empty(problems: Vec<Problem>) -> Result<(), Self> {
        if problems.is_empty() {
            Ok(())
        } else {
            Err(Self::Setup(problems))
        }
    }

    /// Whether someone has to change something before another try can succeed.
    pub(crate) fn needs_an_operator(&self) -> bool {
        match self {
            Self::Url(_) | Self::Setup(_) | Self::Refused(_) => true,
            Self::Unavailable(_) => false,
            Self::Cache(error) => matches!(
                error.kind(),
                BackendErrorKind::Authentication | BackendErrorKind::Permission
            ),
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        match error
            .get_ref()
            .and_then(|cause| cause.downcast_ref::<rustls::Error>())
        {
            Some(cause) => Self::Refused(format!("TLS: {cause}")),
            None => Self::unavailable(error),
        }
    }
}

impl From<BackendError> for Error {
    fn from(error: BackendError) -> Self {
        Self::Cache(error)
    }
}

/// One thing to put right before change data capture can work.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[non_exhaustive]
pub struct Problem {
    /// What is wrong.
    pub message: String,
    /// The SQL that fixes it, if SQL can.
    pub fix: Option<String>,
}

impl Problem {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            fix: None,
        }
    }

    pub(crate) fn fixed_by(self, sql: impl Into<String>) -> Self {
        Self {
            fix: Some(sql.into()),
            ..self
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        for line in self.fix.iter().flat_map(|sql| sql.lines()) {
            write!(f, "\n      {line}")?;
        }
        Ok(())
    }
}

struct List<'a>(&'a [Problem]);

impl fmt::Display for List<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|one| write!(f, "\n  - {one}"))
    }
}

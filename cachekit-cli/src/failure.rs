//! Why a command failed, and its exit code.

use std::fmt;
use std::process::ExitCode;

use cachekit::backend::BackendError;
use cachekit_cdc::Problem;
use serde::Serialize;

use crate::safe_text::without_passwords;

const FAILED: u8 = 1;
const USAGE: u8 = 2;

#[derive(Serialize)]
pub struct Failure {
    pub error: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    problems: Vec<Problem>,
    #[serde(skip)]
    code: u8,
}

impl Failure {
    /// A server failed or refused, or a file holds nothing usable.
    pub fn failed(cause: impl fmt::Display) -> Self {
        Self {
            error: without_passwords(&cause.to_string()),
            problems: Vec::new(),
            code: FAILED,
        }
    }

    /// The arguments or the config are wrong.
    pub fn usage(cause: impl fmt::Display) -> Self {
        Self {
            code: USAGE,
            ..Self::failed(cause)
        }
    }

    pub fn exit_code(&self) -> ExitCode {
        self.code.into()
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "error: {}", self.error)
    }
}

impl From<BackendError> for Failure {
    fn from(error: BackendError) -> Self {
        Self::failed(format!("Redis failed: {error}"))
    }
}

impl From<cachekit_cdc::Error> for Failure {
    fn from(error: cachekit_cdc::Error) -> Self {
        match &error {
            cachekit_cdc::Error::Url(_) => Self::usage(error),
            cachekit_cdc::Error::Setup(problems) => Self {
                problems: problems.clone(),
                ..Self::failed(&error)
            },
            _ => Self::failed(error),
        }
    }
}

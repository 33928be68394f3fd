//! Why a command failed, and its exit code.

use std::fmt;
use std::io::{self, Write};
use std::process::ExitCode;

use cachekit::backend::BackendError;
use cachekit_cdc::Problem;
use serde::Serialize;

use crate::output::Output;
use crate::safe_text::{inert, without_passwords};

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
    /// A server or a file let the command down.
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

    pub fn report(&self, output: Output) -> ExitCode {
        let _ = writeln!(io::stderr(), "{}", output.render(self));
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

/// Prints clap's help or complaint, which may quote an argument.
pub fn report_usage(error: &clap::Error) -> ExitCode {
    let text = error.render().to_string();
    if !error.use_stderr() {
        let _ = write!(io::stdout(), "{}", inert(&text));
        return ExitCode::SUCCESS;
    }
    if std::env::args_os().any(|argument| argument == "--json") {
        return Failure::usage(text.trim_start_matches("error: ")).report(Output::Json);
    }
    let _ = write!(io::stderr(), "{}", inert(&without_passwords(&text)));
    USAGE.into()
}

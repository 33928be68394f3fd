//! Prints every result, error and log line, with control characters escaped.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::process::ExitCode;

use serde::Serialize;
use tracing_subscriber::EnvFilter;

use crate::failure::Failure;
use crate::safe_text::{escape_controls, without_passwords};

/// A command's result: `Display` for people and `Serialize` for programs.
pub trait Report: Display + Serialize {
    fn exit_code(&self) -> ExitCode {
        ExitCode::SUCCESS
    }
}

#[derive(Clone, Copy)]
pub enum Output {
    Text,
    Json,
}

impl Output {
    pub fn print(self, report: &impl Report) -> Result<ExitCode, Failure> {
        match writeln!(io::stdout().lock(), "{}", self.render(report)) {
            // A closed pipe, as in `cachekit timeline … | head`, is no failure.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Failure::failed(error)),
            _ => Ok(report.exit_code()),
        }
    }

    pub fn fail(self, failure: &Failure) -> ExitCode {
        let _ = writeln!(io::stderr(), "{}", self.render(failure));
        failure.exit_code()
    }

    /// Writes to standard error, whatever the logs' level.
    pub fn warn(self, warning: String) {
        let _ = writeln!(io::stderr(), "{}", self.render(&Warning { warning }));
    }

    fn render(self, report: &(impl Display + Serialize)) -> String {
        let text = match self {
            Self::Text => report.to_string(),
            Self::Json => serde_json::to_string(report).unwrap_or_else(|error| {
                serde_json::json!({ "error": error.to_string() }).to_string()
            }),
        };
        escape_controls(text.trim_end())
    }

    /// Logs go to standard error. `RUST_LOG` chooses them.
    pub fn start_logging(self, keeps_running: bool) {
        let default = if keeps_running {
            "warn,cachekit=info"
        } else {
            "off"
        };
        let chosen = std::env::var("RUST_LOG")
            .ok()
            .filter(|chosen| !chosen.is_empty());
        // sqlx logs the value of any URL parameter that it does not know, `sslpassword` included.
        let directives = format!(
            "{},sqlx_postgres::options=off",
            chosen.as_deref().unwrap_or(default)
        );
        let logs = tracing_subscriber::fmt()
            .with_env_filter(EnvFilter::builder().parse_lossy(directives))
            .with_ansi(false)
            .with_writer(|| SafeStderr);
        match self {
            Self::Text => logs.init(),
            Self::Json => logs.json().init(),
        }
    }
}

pub fn byte_size(bytes: u64) -> String {
    match bytes {
        ..0x400 => format!("{bytes} B"),
        0x400..0x10_0000 => format!("{:.1} KiB", bytes as f64 / 1024.0),
        _ => format!("{:.1} MiB", bytes as f64 / (1024.0 * 1024.0)),
    }
}

#[derive(Serialize)]
struct Warning {
    warning: String,
}

impl Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "warning: {}", self.warning)
    }
}

/// Hides passwords in log lines. None can be split, since each event is one `write`.
struct SafeStderr;

impl Write for SafeStderr {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let text = escape_controls(&without_passwords(&String::from_utf8_lossy(event)));
        io::stderr().write_all(text.as_bytes())?;
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

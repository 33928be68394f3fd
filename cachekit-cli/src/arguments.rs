//! The command line: the list of commands, and what is printed when it cannot be parsed.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::failure::Failure;
use crate::options::Options;
use crate::output::Output;
use crate::safe_text::{escape_controls, without_passwords};
use crate::{cdc, doctor, evict, inspect, keys, outbox, timeline};

/// Look into a cachekit cache, evict from it, and run the outbox relay or CDC.
#[derive(Parser)]
#[command(
    name = "cachekit",
    version,
    after_help = "Exit codes: 0 done, 1 failed or found a fault, 2 bad arguments or config."
)]
pub struct Arguments {
    #[command(flatten)]
    pub options: Options,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show what a key holds
    Inspect(inspect::Inspect),
    /// Count and measure the namespace's keys, by template
    Keys(keys::Keys),
    /// Evict keys or tags
    Evict(evict::Evict),
    /// Evict every entry in the namespace
    Clear,
    /// Draw one key's history from the JSON logs of several instances
    Timeline(timeline::Timeline),
    /// Check the servers for anything that stops the cache or weakens its promise
    Doctor(doctor::Doctor),
    /// Create the outbox table, or relay its evictions
    #[command(subcommand)]
    Outbox(outbox::Outbox),
    /// Follow the database's log and evict the rows that change
    Cdc(cdc::Cdc),
}

impl Command {
    pub fn works_on_entries(&self) -> bool {
        match self {
            Self::Inspect(_) | Self::Keys(_) | Self::Evict(_) | Self::Clear => true,
            Self::Outbox(outbox) => matches!(outbox, outbox::Outbox::Relay { .. }),
            Self::Cdc(cdc) => cdc.keeps_running(),
            Self::Timeline(_) | Self::Doctor(_) => false,
        }
    }

    pub fn keeps_running(&self) -> bool {
        match self {
            Self::Outbox(outbox) => outbox.keeps_running(),
            Self::Cdc(cdc) => cdc.keeps_running(),
            _ => false,
        }
    }
}

/// Prints clap's help or error. The error may quote an argument, and so a password.
pub fn print_usage(error: &clap::Error) -> ExitCode {
    let text = error.render().to_string();
    if !error.use_stderr() {
        let _ = write!(io::stdout(), "{}", escape_controls(&text));
        return ExitCode::SUCCESS;
    }
    let failure = Failure::usage(text.trim_start_matches("error: "));
    if std::env::args_os().any(|argument| argument == "--json") {
        return Output::Json.fail(&failure);
    }
    let _ = write!(
        io::stderr(),
        "{}",
        escape_controls(&without_passwords(&text))
    );
    failure.exit_code()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_command_line_is_consistent() {
        super::Arguments::command().debug_assert();
    }
}

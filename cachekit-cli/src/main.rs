//! The `cachekit` command: looks into a cache, evicts from it, and runs the outbox relay or CDC.

mod arguments;
mod cdc;
mod daemon;
mod doctor;
mod evict;
mod failure;
mod inspect;
mod keys;
mod namespace;
mod options;
mod outbox;
mod output;
mod safe_text;
mod timeline;

use std::process::ExitCode;

use clap::Parser;

use arguments::{Arguments, Command};
use failure::Failure;
use output::Output;

fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => return arguments::print_usage(&error),
    };
    let output = arguments.options.output();
    output.start_logging(arguments.command.keeps_running());
    let result = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(Failure::failed)
        .and_then(|runtime| {
            let result = runtime.block_on(run(arguments, output));
            // A name lookup that hangs must not hold up the exit.
            runtime.shutdown_background();
            result
        });
    result.unwrap_or_else(|failure| output.fail(&failure))
}

async fn run(arguments: Arguments, output: Output) -> Result<ExitCode, Failure> {
    let options = &arguments.options;
    if arguments.command.works_on_entries() {
        namespace::warn_if_unused(options).await;
    }
    match arguments.command {
        Command::Inspect(inspect) => output.print(&inspect.run(options).await?),
        Command::Keys(keys) => output.print(&keys.run(options).await?),
        Command::Evict(evict) => output.print(&evict.run(options).await?),
        Command::Clear => output.print(&evict::clear(options).await?),
        Command::Timeline(timeline) => output.print(&timeline.run(options)?),
        Command::Doctor(doctor) => output.print(&doctor.run(options).await?),
        Command::Outbox(outbox) => outbox.run(options).await,
        Command::Cdc(cdc) => cdc.run(options).await,
    }
}

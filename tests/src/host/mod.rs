//! What a test borrows from the machine: ports, directories, programs and processes.

mod memory;
mod port;
mod process;
mod program;
mod scratch;
mod server;

pub use memory::resident_kib;
pub(crate) use port::CLUSTER_BUS_OFFSET;
pub use port::Port;
pub use process::Process;
pub(crate) use program::require_program;
pub use program::{find_program, output_of};
pub use scratch::Scratch;
pub(crate) use server::Server;

//! Everything that needs sqlx: [`Tx`], what differs between its databases, and the outbox.

mod driver;
mod open;
pub mod outbox;
mod savepoint;
mod tx;

pub use driver::Driver;
pub use savepoint::Savepoint;
pub use tx::Tx;

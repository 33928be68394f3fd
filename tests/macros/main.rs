//! The attributes, as users write them, on the memory backend and SQLite.

mod shapes;
mod support;

//! Reads Parquet files as batches of rows, and writes such batches to new files.
//!
//! Values travel as their physical types, and are written under the schema that they came with. So
//! logical types and field ids survive even where Arrow has no equivalent.

mod footer;
mod read;
mod schema;
mod tune;
mod types;
mod write;

pub(crate) use footer::Footer;
pub(crate) use read::{pipe, read};
pub(crate) use schema::TableSchema;
pub use tune::Codec;
pub(crate) use write::Output;
pub use write::Settings;

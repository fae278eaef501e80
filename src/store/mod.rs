//! Layout files, the column cache and saved state, in a directory private to one daemon.
//!
//! The store holds the only copy of nothing except what was learned, so a damaged file is *set
//! aside* (renamed to `*.damaged`) and colfs carries on. Any other error may be temporary, so it
//! deletes nothing. `in_place` is the exception: it replaces a source file with its layout, which
//! is then the only copy. `docs/store.md` gives the formats.
//!
//! A layout is a list of *extents*, each a run of pages copied from the source file. A *page* here
//! is 4,096 bytes, not a Parquet page. A layout's *index* lists its extents and page checksums. A
//! file's *tail* is its footer and the page indexes and bloom filters before it. A file has
//! *settled* once it has gone unchanged for long enough to be copied.

mod arrange;
mod build;
mod build_group;
mod cache;
mod catalog;
mod content;
mod disk;
mod error;
mod group;
mod header;
mod ids;
pub(crate) mod in_place;
mod layout;
mod open_source;
mod pages;
mod roster;
mod state;
mod stripes;
#[cfg(test)]
mod tests;
mod verify;

pub(crate) use arrange::{Checksums, Metadata, arrange, arrange_member};
pub use build::LayoutSpec;
pub(crate) use build_group::MemberSpec;
pub(crate) use cache::{CacheSettings, CacheUsage, CachedPages, ColumnCache};
pub use catalog::Store;
pub(crate) use catalog::Summary;
pub(crate) use content::{DeviceWork, FileContent, Originals};
pub(crate) use disk::{OpenError, StoreDir};
use error::damaged;
pub(crate) use error::{BuildError, is_damage};
pub(crate) use group::MAX_MEMBERS;
pub use header::Header;
pub(crate) use header::sidecar_base;
pub(crate) use ids::GroupId;
pub use ids::{LayoutOffset, PlanId, TableId};
pub(crate) use layout::Layout;
pub(crate) use open_source::OpenSource;
pub use pages::PageMap;
pub(crate) use pages::Segment;
pub use state::decode_state;
pub(crate) use stripes::{Member, Stripes};
pub(crate) use verify::{Finding, Verdict, verify, verify_in_place};

/// The store's name inside the source, unless it is put elsewhere.
pub(crate) const DEFAULT_NAME: &str = ".colfs";

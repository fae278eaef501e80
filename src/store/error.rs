//! The errors of reading and building layouts, and the test for whether a file is damaged.

use std::io;

use colfs_format::Unmapped;

/// Says that a file's bytes are wrong. It is wrapped in an `io::Error`, since it arises in the
/// middle of reads, and `is_damage` recognizes it there.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Damage(&'static str);

/// The error for a file that is damaged in the way that `what` says.
pub(super) fn damaged(what: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, Damage(what))
}

/// Whether an error shows that a file's bytes are wrong or cut short. A failure to read them, such
/// as `EIO` or a lack of descriptors or memory, says nothing about them and may be temporary.
pub(crate) fn is_damage(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::UnexpectedEof
        || error.get_ref().is_some_and(|inner| inner.is::<Damage>())
}

/// Why a file did not get its layout, or was not restored.
#[derive(Debug, thiserror::Error)]
pub enum BuildError {
    #[error("it is open for writing")]
    Busy,
    #[error("its directory was being listed")]
    Listed,
    #[error("it changed while it was copied")]
    Changed,
    #[error("it is too small for its share of the budget to hold anything")]
    TooSmall,
    #[error("the store's disk is too full; free some space, or use --store")]
    NoRoom,
    /// The file cannot safely be reordered in place, for this reason.
    #[error("{0}")]
    Unsafe(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<Unmapped> for BuildError {
    fn from(reason: Unmapped) -> Self {
        match reason {
            Unmapped::Unreadable(kind) => Self::Io(kind.into()),
            reason => Self::Unsafe(reason.to_string()),
        }
    }
}

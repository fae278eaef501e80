//! Where a layout is put.

use serde::{Deserialize, Serialize};

/// Where a layout is put. It is serialized as a bool that is true for `InPlace`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "bool", into = "bool")]
pub enum Placement {
    /// In the store, as a second copy of the hot columns. The source file stays as it is.
    #[default]
    Store,
    /// In the source file's place, as the only copy of all its columns.
    InPlace,
}

impl From<bool> for Placement {
    fn from(is_in_place: bool) -> Self {
        if is_in_place { Self::InPlace } else { Self::Store }
    }
}

impl From<Placement> for bool {
    fn from(placement: Placement) -> Self {
        placement == Placement::InPlace
    }
}

//! An open file of the source, which may turn out to have been reordered in place.

use std::fs::File;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use super::in_place::Marker;
use super::{Layout, Store};
use crate::source::{FileId, FileVersion};

/// An open source file that remembers whether it is a replacement, so that reads need not check
/// again until the file changes.
pub struct OpenSource {
    /// Open for reading, writing or both, as its handle was.
    pub file: Arc<File>,
    /// Which file it is.
    pub id: FileId,
    /// The file version that was last checked, and its marker if it was a replacement.
    marked: Mutex<Option<(FileVersion, Option<Marker>)>>,
    /// The layout inside it, if it is a replacement. It stays open here, since there is no source
    /// to fall back to.
    embedded: Mutex<Option<(Marker, Arc<Layout>)>>,
}

impl OpenSource {
    /// Wraps a file that was just opened.
    pub fn new(file: Arc<File>, id: FileId) -> Self {
        let open = Self { file, id, marked: None.into(), embedded: None.into() };
        // Reading the marker needs read permission, which may be lost while the file is open, so
        // read it now. If that fails, each read tries again.
        let _ = open.size_if_replaced();
        open
    }

    /// The size of the original, if the file is a replacement. The mount must then show the
    /// original's bytes, not the file's own.
    pub(crate) fn size_if_replaced(&self) -> io::Result<Option<u64>> {
        Ok(self.marker(&FileVersion::of(&self.file)?)?.map(|marker| marker.original_size))
    }

    /// Its marker, if this version of the file is a replacement.
    fn marker(&self, version: &FileVersion) -> io::Result<Option<Marker>> {
        let mut marked = self.marked.lock();
        let marker = match *marked {
            Some((known, marker)) if known == *version => marker,
            Some((_, None)) if !Marker::is_possible(version) => None,
            known => match (Marker::of_open(&self.file, version), known) {
                (Err(error), Some((known, marker)))
                    if error.kind() == io::ErrorKind::PermissionDenied
                        && known.size == version.size =>
                {
                    marker
                }
                (marker, _) => marker?,
            },
        };
        *marked = Some((*version, marker));
        Ok(marker)
    }

    /// The version of the file as the mount shows it, and its layout if it is a replacement.
    pub(crate) fn current(&self, store: &Store) -> io::Result<(FileVersion, Option<Arc<Layout>>)> {
        let version = FileVersion::of(&self.file)?;
        let Some(marker) = self.marker(&version)? else { return Ok((version, None)) };
        let held = self.embedded.lock().clone().filter(|(held, _)| *held == marker);
        let layout = match held {
            Some((_, layout)) => layout,
            None => {
                let layout = store.embedded((self.id, version), || marker.open(&self.file))?;
                *self.embedded.lock() = Some((marker, layout.clone()));
                layout
            }
        };
        Ok((FileVersion { size: layout.header.source.size, ..version }, Some(layout)))
    }
}

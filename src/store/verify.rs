//! Checks a whole store against its source, changing nothing.

use std::collections::{HashMap, HashSet};
use std::io;

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::catalog::id_of;
use super::disk::SET_ASIDE;
use super::in_place::{self, Marker};
use super::{Layout, Original, Store, state};
use crate::device;
use crate::source::{FileId, Found, Source, Stamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    /// Sound, but its source has changed or gone. It is not served.
    Stale,
    Damaged,
    /// A mount found it damaged and stopped using it.
    SetAside,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    /// Its name in the store.
    pub file: String,
    pub source: Option<String>,
    pub verdict: Verdict,
    pub reason: Option<String>,
    /// It is a file of the source that was reordered in place, and `file` is its path.
    pub in_place: bool,
}

/// One finding for each layout, and for each state file that is not sound. `progress` is told how
/// many files are done, of how many.
pub fn verify(
    source: &Source,
    store: &Store,
    mut progress: impl FnMut(usize, usize),
) -> io::Result<Vec<Finding>> {
    let mut names = store.disk.names()?;
    names.sort();
    let id = |name: &str| id_of(name.trim_end_matches(SET_ASIDE));
    let wanted: HashSet<FileId> = names.iter().filter_map(|name| id(name)).collect();
    let found = source.walk(|_| true).filter(|found| wanted.contains(&found.id));
    let sources: HashMap<FileId, Found> =
        found.take_while(|_| !wanted.is_empty()).map(|f| (f.id, f)).collect();

    let mut findings = Vec::new();
    for (done, name) in names.iter().enumerate() {
        progress(done, names.len());
        let found = id(name).and_then(|id| sources.get(&id));
        let checked = match name {
            _ if name.ends_with(SET_ASIDE) => Ok(Some(Verdict::SetAside)),
            _ if name.ends_with(state::SUFFIX) => store.read_state(name).map(|_| None),
            _ if id_of(name).is_some() => check_layout(source, store, name, found).map(Some),
            _ => Ok(None),
        };
        let (verdict, reason) = match checked {
            Ok(Some(verdict)) => (verdict, None),
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                (Verdict::Damaged, Some(error.to_string()))
            }
            // A running daemon may have just removed it.
            Ok(None) | Err(_) => continue,
        };
        let source = found.map(|found| found.path.to_string_lossy().into_owned());
        findings.push(Finding { file: name.clone(), source, verdict, reason, in_place: false });
    }
    Ok(findings)
}

/// One finding for each file that was reordered in place.
pub fn verify_in_place(source: &Source, mut progress: impl FnMut(usize, usize)) -> Vec<Finding> {
    let files: Vec<_> = source.walk(|_| true).filter(|f| Marker::is_possible(&f.stamp)).collect();
    let check = |(done, listed): (usize, &Found)| {
        progress(done, files.len());
        let (file, found) = source.open_file(&listed.path).ok()?;
        let marker = Marker::of(&file, &found.stamp).ok()??;
        device::evict(&file);
        let layout = marker.open(&file).and_then(|layout| in_place::check(&file).map(|_| layout));
        let reason = layout.and_then(|layout| layout.matches(None, |_| Ok(()))).err();
        let path = found.path.to_string_lossy().into_owned();
        let verdict = if reason.is_some() { Verdict::Damaged } else { Verdict::Ok };
        let reason = reason.map(|error| error.to_string());
        Some(Finding { file: path, source: None, verdict, reason, in_place: true })
    };
    files.iter().enumerate().filter_map(check).collect()
}

fn check_layout(
    source: &Source,
    store: &Store,
    name: &str,
    found: Option<&Found>,
) -> io::Result<Verdict> {
    let layout = Layout::open(store.disk.open(name, OFlags::RDONLY)?)?;
    // It is the device's copy that is in question.
    device::evict(&layout.file);
    device::fetch(&layout.file, &layout.pages.data());
    layout.matches(None, |_| Ok(()))?;

    let Some((file, _)) = found.and_then(|found| source.open_file(&found.path).ok()) else {
        return Ok(Verdict::Stale);
    };
    let is_current = || Stamp::of(&file).is_ok_and(|stamp| stamp == layout.header.source);
    match is_current().then(|| {
        layout.matches(Some(Original::Plain(&file, layout.header.source.size)), |_| Ok(()))
    }) {
        Some(Ok(true)) => Ok(Verdict::Ok),
        Some(Ok(false)) if is_current() => Err(super::damaged("it differs from its source")),
        Some(Err(error)) if is_current() => Err(error),
        _ => Ok(Verdict::Stale),
    }
}

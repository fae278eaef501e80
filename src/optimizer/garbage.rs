//! Removes the layouts that should no longer exist.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use colfs_plan::{Budget, Placement};
use colfs_workload::Table;
use tracing::{debug, warn};

use super::context::{Context, is_transient};
use super::listing::{FileListing, Lister};
use super::models::assumed;
use super::policy::{Mode, Wait};
use super::state::Event;
use crate::source::{FileId, FileVersion, SourceFile};
use crate::store::{Summary, TableId};

/// A search of the whole source that met an error is repeated after this long.
const SEARCH_RETRY: Duration = Duration::from_secs(600);

/// Remembers where files have gone, so that a layout is not deleted while its file lives on.
#[derive(Default)]
pub(super) struct GarbageCollector {
    /// Files with a layout that have moved out of their table's directories.
    strays: Vec<PathBuf>,
    /// Files with a layout that the last search could not rule out, and when to search again.
    unfound: Option<(HashSet<FileId>, Instant)>,
}

impl GarbageCollector {
    /// Deletes the layouts whose file is gone, changed or unwanted, whose table has no plan, or which are
    /// over the budget.
    pub(super) fn collect(&mut self, cx: &Context, lister: &mut Lister, listing: &FileListing) {
        let store = &cx.server.store;
        for table in cx.tables.planned().iter().filter(|table| listing.is_excluded(table)) {
            // Files that were reordered in place are left as they are, like all that is excluded.
            cx.tables.notify(table, Event::Abandoned(Wait::Excluded, Placement::Store));
        }
        let tables = cx.tables.planned();
        let unwanted =
            |table: &Arc<Table>| (TableId::of(table.name()), listing.unwanted(table).collect());
        let unwanted: HashMap<TableId, HashSet<FileId>> = tables.iter().map(unwanted).collect();
        // An unreadable layout has been logged already. Skip it until it can be read.
        let mut layouts: Vec<Summary> = store.summaries().into_iter().flatten().collect();
        layouts
            .extract_if(.., |l| {
                unwanted.get(&l.header.table).is_none_or(|files| files.contains(&l.id))
            })
            .for_each(|l| store.retire(l.id));

        let mut versions: HashMap<FileId, FileVersion> =
            listing.files().map(|found| (found.id, found.version)).collect();
        let missing =
            layouts.iter().map(|layout| layout.id).filter(|id| !versions.contains_key(id));
        let (strays, saw_everything) = self.find_strays(cx, lister, missing.collect(), listing);
        versions.extend(strays.iter().map(|found| (found.id, found.version)));
        // Only a file's own layout is compared with it again after a rename or a chmod.
        let is_current = |Summary { id, header, group }: &Summary| match (versions.get(id), group) {
            (Some(version), None) => version.matches_but_for_ctime(&header.source),
            (Some(version), Some(_)) => *version == header.source,
            (None, _) => !saw_everything,
        };
        layouts.extract_if(.., |layout| !is_current(layout)).for_each(|l| store.retire(l.id));
        if !cx.settings.observe {
            Self::keep_to_budgets(cx, layouts, listing);
        }
        if let Err(error) = store.sweep_groups() {
            warn!(%error, "cannot give a group's space back yet");
        }
    }

    /// Applies the mount's budget and each table's own to the layouts under it.
    fn keep_to_budgets(cx: &Context, mut layouts: Vec<Summary>, listing: &FileListing) {
        let (mut tables, shares) = (cx.tables.planned(), listing.shares(cx));
        for table in tables.extract_if(.., |table| cx.budget_of(table).1) {
            let id = TableId::of(table.name());
            let own = layouts.extract_if(.., |layout| layout.header.table == id).collect();
            Self::keep_to_budget(cx, (cx.budget_of(&table).0, &shares), (&[table], own), listing);
        }
        Self::keep_to_budget(cx, (cx.settings.budget, &shares), (&tables, layouts), listing);
    }

    /// Retires the layouts of `tables` that exceed their share of a budget. Under a total budget, it
    /// retires only as many as it takes to leave room for every file's share.
    fn keep_to_budget(
        cx: &Context,
        (budget, shares): (Budget, &HashMap<TableId, f64>),
        (tables, mut layouts): (&[Arc<Table>], Vec<Summary>),
        listing: &FileListing,
    ) {
        let share = tables.iter().find_map(|table| shares.get(&TableId::of(table.name())));
        let (store, Some(share)) = (&cx.server.store, share) else { return };
        let excess = |l: &Summary| l.bytes() as f64 - share * l.header.source.size as f64;
        layouts.sort_by(|a, b| excess(a).total_cmp(&excess(b)));
        let Budget::Total(total) = budget else {
            return layouts.iter().filter(|l| excess(l) > 0.0).for_each(|l| store.retire(l.id));
        };
        let files = tables.iter().flat_map(|table| listing.wanted(table)).map(|(file, _)| file);
        let unbuilt = files.filter(|file| !store.has(file.id));
        let mut used: f64 = layouts.iter().map(|layout| layout.bytes() as f64).sum();
        let mut wanted = used + unbuilt.map(|file| share * file.version.size as f64).sum::<f64>();
        while let Some(layout) =
            layouts.pop_if(|l| used > total as f64 || (wanted > total as f64 && excess(l) > 0.0))
        {
            store.retire(layout.id);
            used -= layout.bytes() as f64;
            wanted -= excess(&layout);
        }
    }

    /// Finds files that have left their table's directories, and lets their layouts serve again. It
    /// walks the whole source only if one is not where it was last seen. Also returns whether the
    /// files that it did not find are known to be gone.
    fn find_strays(
        &mut self,
        cx: &Context,
        lister: &mut Lister,
        mut missing: HashSet<FileId>,
        listing: &FileListing,
    ) -> (Vec<SourceFile>, bool) {
        let (store, source) = (&cx.server.store, &cx.server.source);
        let remembered = self.strays.iter().filter_map(|path| Some(source.open_file(path).ok()?.1));
        let mut strays: Vec<SourceFile> =
            remembered.filter(|found| missing.remove(&found.id)).collect();
        let was_searched = self
            .unfound
            .as_ref()
            .is_some_and(|(unfound, retry)| missing.is_subset(unfound) && Instant::now() < *retry);
        let mut saw_everything = false;
        if !missing.is_empty() && !was_searched {
            let find = |found: SourceFile| {
                strays.extend(
                    (source.admits(&found.path) && missing.remove(&found.id)).then_some(found),
                );
            };
            let unlisted = lister.walk(|_| true, |_| true, find);
            saw_everything =
                !unlisted.iter().chain(&listing.unlisted).any(|u| is_transient(&u.error));
            self.unfound = (!saw_everything).then(|| (missing, Instant::now() + SEARCH_RETRY));
        }
        self.strays = strays.iter().map(|found| found.path.clone()).collect();

        for found in &strays {
            let has_moved =
                matches!(store.header(found.id), Ok(Some(h)) if h.source != found.version);
            let has_settled = found.version.has_settled(cx.settings.settle);
            if has_moved
                && !cx.is_held(Mode::Background)
                && has_settled
                && let Ok((file, now)) = source.open_file(&found.path)
                && now == *found
                && let models = cx.models_of_file(found).unwrap_or_else(assumed)
                && let throttle = cx.throttle(None, &models, Mode::Background)
                && let Err(error) = store.recheck(source, (&file, found), throttle)
            {
                debug!(path = ?found.path, %error, "its source serves, until the next round");
            }
        }
        (strays, saw_everything)
    }
}

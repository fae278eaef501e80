//! Removes the layouts that should no longer exist.

use std::collections::{HashMap, HashSet};

use super::survey::{GROWTH_ROOM, Survey};
use super::{Mode, Optimizer};
use crate::daemon::Budget;
use crate::daemon::ledger::table_id;
use crate::device::Devices;
use crate::source::{FileId, Found, Stamp};
use crate::store::Summary;

impl Optimizer<'_> {
    /// Deletes the layouts whose file is gone or changed, whose table has no plan, or which are
    /// over the budget.
    pub(super) fn tidy(&mut self, survey: &Survey, devices: &Devices) {
        let (store, settings) = (&self.server.store, &self.daemon.settings);
        let planned: HashSet<u64> = self.planned().iter().map(|table| table_id(table)).collect();
        let mut layouts = store.summaries();
        layouts
            .extract_if(.., |l| !planned.contains(&l.header.table))
            .for_each(|l| store.retire(l.id));

        let mut stamps: HashMap<FileId, Stamp> =
            survey.files().map(|found| (found.id, found.stamp)).collect();
        let missing = layouts.iter().map(|layout| layout.id).filter(|id| !stamps.contains_key(id));
        let strays = self.find_strays(missing.collect(), devices);
        stamps.extend(strays.iter().map(|found| (found.id, found.stamp)));
        let saw_everything = self.server.source.listing_errors() == survey.errors;

        let (share, mut room) = match settings.budget {
            _ if settings.observe => (f64::INFINITY, u64::MAX),
            Budget::Share(share) => (share, u64::MAX),
            Budget::Total(total) => (self.share(survey, &[]) / GROWTH_ROOM, total),
        };
        for Summary { id, header } in layouts {
            let bytes = header.file_bytes();
            let is_current =
                stamps.get(&id).map_or(!saw_everything, |stamp| stamp.resembles(&header.source));
            if is_current && bytes <= room && bytes as f64 <= share * header.source.size as f64 {
                room -= bytes;
            } else {
                store.retire(id);
            }
        }
    }

    /// Finds files that have left their table's directories, and lets their layouts serve again.
    /// Only one that is not where it was last seen costs a walk of the whole source.
    fn find_strays(&mut self, mut missing: HashSet<FileId>, devices: &Devices) -> Vec<Found> {
        let (store, source) = (&self.server.store, &self.server.source);
        let remembered =
            self.memory.strays.iter().filter_map(|path| Some(source.open_file(path).ok()?.1));
        let mut strays: Vec<Found> = remembered.filter(|found| missing.remove(&found.id)).collect();
        if !missing.is_empty() {
            strays.extend(
                source
                    .walk(|_| true)
                    .filter(|f| source.filter.admits(&f.path) && missing.remove(&f.id)),
            );
        }
        self.memory.strays = strays.iter().map(|found| found.path.clone()).collect();

        for found in &strays {
            let has_moved =
                store.header(found.id).is_some_and(|header| header.source != found.stamp);
            let has_settled = found.stamp.time_to_settle(self.daemon.settings.settle).is_zero();
            if has_moved
                && has_settled
                && let Ok((file, now)) = source.open_file(&found.path)
                && now == *found
            {
                // A failure leaves the source serving, and the next round tries again.
                let _ =
                    store.recheck(source, (&file, found), self.pacer(devices, Mode::Background));
            }
        }
        strays
    }
}

//! What the optimizer does differently under `--in-place`.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::survey::{Member, Survey};
use super::{Mode, Optimizer, Outcome};
use crate::daemon::ledger::{Plan, table_id};
use crate::device::Devices;
use crate::source::{FileId, Found};
use crate::store::BuildError;
use crate::store::in_place::{Marker, Order, examine};

const RETRY: Duration = Duration::from_secs(600);

impl Optimizer<'_> {
    /// The markers of those among `files` that have been replaced.
    pub(super) fn markers<'f>(
        &mut self,
        files: impl Iterator<Item = &'f Found>,
    ) -> HashMap<FileId, Marker> {
        let known = std::mem::take(&mut self.memory.markers);
        for found in files.filter(|found| Marker::is_possible(&found.stamp)) {
            let read = || Marker::of(self.server.source.resolve(&found.path)?, &found.stamp);
            let marker = match known.get(&found.id) {
                Some(&(stamp, marker)) if stamp == found.stamp => Ok(marker),
                _ => read(),
            };
            self.memory.markers.extend(marker.map(|marker| (found.id, (found.stamp, marker))));
        }
        self.memory.markers.iter().filter_map(|(&id, &(_, marker))| Some((id, marker?))).collect()
    }

    /// Why a table is better planned for the store, if most of a sample of it cannot be replaced.
    pub(super) fn objection_to_replacing(&self, sample: &[Member]) -> Option<String> {
        let objection = |member: &Member| {
            let Member { file, found, map, .. } = member;
            examine(&self.server.source, (file, found), member.original(), map).err()
        };
        let objections: Vec<_> = sample.iter().filter_map(objection).collect();
        objections
            .first()
            .filter(|_| 2 * objections.len() > sample.len())
            .map(BuildError::to_string)
    }

    /// Returns the extra bytes, or `None` if the plan measured badly and nothing was swapped.
    pub(super) fn replace(
        &self,
        plan: &Plan,
        member: &Member,
        budget: u64,
        devices: &Devices,
        mode: Mode,
    ) -> Result<Option<u64>, BuildError> {
        let Member { file, found, map, binding, embedded } = member;
        let devices = &*devices.for_layouts(true);
        let tail_probe = binding.table().learned().tail_probe;
        let order = Order {
            original: member.original(),
            map,
            blueprint: &plan.blueprint,
            index: &|id| binding.index(id),
            tail_probe,
            budget,
            table: table_id(binding.table()),
            plan: plan.id,
        };
        // Afterwards there is no original to measure against.
        let approve =
            |layout: &_| embedded.is_some() || self.judge(plan, member, layout, devices, mode);
        self.daemon
            .fs
            .swapper(|s| s.replace((file, found), &order, self.pacer(devices, mode), approve))
    }

    /// Restores the files of the tables that have lost their plans.
    pub(super) fn restore_abandoned(
        &mut self,
        survey: &Survey,
        devices: &Devices,
        mode: Mode,
    ) -> Outcome {
        let mut outcome = Outcome::default();
        for table in self.server.workload.tables() {
            let is_due = mode != Mode::Background || Instant::now() >= self.next_restore;
            if !is_due || !self.daemon.ledger.course(&table).to_restore {
                continue;
            }
            let mut left = (0, 0);
            for listed in survey.files_near(&table) {
                let Some(marker) = survey.replaced.get(&listed.id) else { continue };
                // One that cannot be opened may be this table's.
                let is_ours =
                    self.member(listed, &table).is_some() || self.may_belong(listed, &table);
                match is_ours.then(|| self.restore(listed, devices, mode)) {
                    None | Some(Ok(())) => {}
                    Some(Err(_)) if self.daemon.orders.is_halted() => return outcome,
                    Some(Err(error)) => {
                        warn!(path = ?listed.path, %error, "cannot restore; it stays reordered");
                        outcome.failures.push(format!("{}: {error}", listed.path.display()));
                        left = (left.0 + 1, left.1 + marker.extra_bytes());
                    }
                }
            }
            let mut course = self.daemon.ledger.course(&table);
            (course.to_restore, course.replaced) = (left.0 > 0, left);
            drop(course);
            self.daemon.ledger.save(self.server, &table);
        }
        if !outcome.failures.is_empty() {
            self.next_restore = Instant::now() + RETRY;
        }
        outcome
    }

    fn restore(&self, listed: &Found, devices: &Devices, mode: Mode) -> Result<(), BuildError> {
        let (file, found) = self.server.source.open_file(&listed.path)?;
        self.daemon
            .fs
            .swapper(|swapper| swapper.restore((&file, &found), self.pacer(devices, mode)))?;
        info!(path = ?found.path, "restored");
        Ok(())
    }
}

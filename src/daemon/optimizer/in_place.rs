//! What the optimizer does differently under `--in-place`.

use std::collections::HashMap;

use tracing::{info, warn};

use super::survey::{Member, Survey};
use super::{Mode, Optimizer, Outcome};
use crate::daemon::ledger::{Plan, table_id};
use crate::device::Devices;
use crate::source::{FileId, Found};
use crate::store::BuildError;
use crate::store::in_place::{Marker, Order, examine};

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
            if !self.daemon.ledger.course(&table).to_restore {
                continue;
            }
            for listed in
                survey.files_near(&table).iter().filter(|f| survey.replaced.contains_key(&f.id))
            {
                let Some(Member { file, found, .. }) = self.member(listed, &table) else {
                    continue;
                };
                let pace = self.pacer(devices, mode);
                match self.daemon.fs.swapper(|swapper| swapper.restore((&file, &found), pace)) {
                    Ok(_) => info!(path = ?found.path, "restored"),
                    Err(_) if self.daemon.orders.is_halted() => return outcome,
                    Err(error) => {
                        warn!(path = ?found.path, %error, "cannot restore; it stays reordered");
                        outcome.failures.push(format!("{}: {error}", found.path.display()));
                    }
                }
            }
            let mut course = self.daemon.ledger.course(&table);
            (course.to_restore, course.replaced) = (false, (0, 0));
            drop(course);
            self.daemon.ledger.save(self.server, &table);
        }
        outcome
    }
}

//! What the optimizer does differently under `--in-place`.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use colfs_plan::CostModels;
use colfs_system::is_gone;
use colfs_workload::Table;
use tracing::info;

use super::models::assumed;
use super::survey::{Member, Survey};
use super::{Mode, Optimizer};
use crate::daemon::ledger::{Plan, table_id};
use crate::source::{FileId, SourceFile, Unlisted};
use crate::store::BuildError;
use crate::store::in_place::{Marker, ReplaceSpec, examine};

const RETRY: Duration = Duration::from_secs(600);

impl Optimizer<'_> {
    /// The markers of those among `files` that have been replaced. Those that cannot be asked are
    /// added to `unlisted`.
    pub(super) fn markers<'f>(
        &mut self,
        files: impl Iterator<Item = &'f SourceFile>,
        unlisted: &mut Vec<Unlisted>,
    ) -> HashMap<FileId, Marker> {
        let known = std::mem::take(&mut self.memory.markers);
        for found in files.filter(|found| Marker::is_possible(&found.version)) {
            let read = || Marker::of(self.server.source.resolve(&found.path)?, &found.version);
            let marker = match known.get(&found.id) {
                Some(&(version, marker)) if version == found.version => Ok(marker),
                _ => read(),
            };
            match marker {
                Ok(marker) => _ = self.memory.markers.insert(found.id, (found.version, marker)),
                Err(error) if is_gone(&error) => {}
                Err(error) => {
                    self.report_unreadable(&found.path, &error);
                    unlisted.push(Unlisted { path: found.path.clone(), error });
                }
            }
        }
        self.memory.markers.iter().filter_map(|(&id, &(_, marker))| Some((id, marker?))).collect()
    }

    /// Why a table is better planned for the store, if most of a sample of it cannot be replaced.
    pub(super) fn objection_to_replacing(&self, sample: &[Member]) -> Option<String> {
        let objection = |member: &Member| {
            let Member { file, found, map, .. } = member;
            examine(&self.server.source, (file, found), member.original(), map)
                .err()
                // Any other error is reported when it stops a build.
                .filter(|error| matches!(error, BuildError::Unsafe(_)))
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
        devices: &CostModels,
        mode: Mode,
    ) -> Result<Option<u64>, BuildError> {
        let Member { file, found, map, binding, embedded } = member;
        let devices = &*devices.for_layouts(true);
        let tail_probe = binding.table().learned().tail_probe;
        let spec = ReplaceSpec {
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
        self.daemon.fs.swapper().replace((file, found), &spec, self.pacer(devices, mode), approve)
    }

    /// Restores the files of the tables that have lost their plans.
    pub(super) fn restore_abandoned(&mut self, survey: &Survey, mode: Mode) {
        if mode == Mode::Background && Instant::now() < self.next_restore {
            return;
        }
        for table in self.server.workload.tables() {
            if self.daemon.ledger.course(&table).to_restore {
                self.restore_table(&table, survey, mode);
            }
        }
    }

    /// Returns how many files stay reordered.
    pub(super) fn restore_table(&mut self, table: &Table, survey: &Survey, mode: Mode) -> usize {
        let mut left = self.replacements_of(table, survey);
        left.retain(|(listed, _)| match self.restore(listed, mode) {
            Ok(()) => false,
            Err(_) if self.daemon.orders.is_halted() => true,
            Err(error) => {
                self.report(&listed.path, format!("cannot be restored: {error}"));
                true
            }
        });
        let is_unfinished = !left.is_empty() || survey.unlisted_near(table).next().is_some();
        if is_unfinished && !self.daemon.orders.is_halted() {
            self.next_restore = Instant::now() + RETRY;
        }
        let mut course = self.daemon.ledger.course(table);
        course.to_restore = is_unfinished;
        course.replaced = (left.len(), left.iter().map(|(_, marker)| marker.extra_bytes()).sum());
        drop(course);
        self.daemon.ledger.save(self.server, table);
        left.len()
    }

    /// Reports a file that does not pass for a replacement, if that is because it was cut short.
    pub(super) fn check_whole(&mut self, listed: &SourceFile) {
        let check = |(file, found): (_, SourceFile)| Marker::of_open(&file, &found.version);
        if let Err(error) = self.server.source.open_file(&listed.path).and_then(check) {
            self.report_unreadable(&listed.path, &error);
        }
    }

    /// The files of a table that are reordered in place.
    pub(super) fn replacements_of<'s>(
        &mut self,
        table: &Table,
        survey: &'s Survey,
    ) -> Vec<(&'s SourceFile, &'s Marker)> {
        let marked = |file: &'s SourceFile| Some((file, survey.replaced.get(&file.id)?));
        let mut files: Vec<_> = survey.files_near(table).iter().filter_map(marked).collect();
        // One that cannot be opened may be this table's.
        files
            .retain(|(file, _)| self.member(file, table).is_some() || self.may_belong(file, table));
        files
    }

    fn restore(&self, listed: &SourceFile, mode: Mode) -> Result<(), BuildError> {
        if self.daemon.orders.is_halted() {
            return Err(BuildError::Io(std::io::ErrorKind::Interrupted.into()));
        }
        let (file, found) = self.server.source.open_file(&listed.path)?;
        let devices = self.devices_of_file(&found).unwrap_or_else(assumed);
        self.daemon.fs.swapper().restore((&file, &found), self.pacer(&devices, mode))?;
        self.server.source.note_left_alone(&found.path, None);
        info!(path = ?found.path, "restored");
        Ok(())
    }
}

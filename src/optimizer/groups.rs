//! Finds the groups that a table's small files should get, and builds one.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use colfs_plan::{CostModels, Placement};
use colfs_workload::{FileKey, Table};

use super::context::Context;
use super::gather::{Batch, first_groups, merges};
use super::listing::{Lister, TableFile};
use super::measure::judge;
use super::placement::metadata;
use super::policy::{Mode, PaybackModel};
use super::state::Plan;
use crate::source::SourceFile;
use crate::store::{BuildError, DeviceWork, GroupId, MemberSpec, TableId, arrange_member};

/// Too few files for a group wait for more until the oldest has settled this many times over, and at
/// least for `MIN_PATIENCE`.
const PATIENCE_SETTLES: u32 = 10;
const MIN_PATIENCE: Duration = Duration::from_secs(30);

/// A small file that is in a group, or is ready to be.
pub(super) struct SmallFile<'a> {
    pub file: &'a SourceFile,
    /// The group that has it as the plan says, if any.
    pub group: Option<GroupId>,
    pub cold_visits: f64,
    /// How many times over its first copy is expected to repay its cost.
    pub payback: f64,
}

/// The work on one table's groups.
#[derive(Clone, Copy)]
pub(super) struct Groups<'a> {
    pub cx: &'a Context,
    pub table: &'a Table,
    pub plan: &'a Plan,
    pub models: &'a CostModels,
    /// The budget, as a share of each file.
    pub share: f64,
    pub mode: Mode,
}

impl Groups<'_> {
    /// The members of each group to build now, with how many times over that is expected to repay.
    pub(super) fn due<'f>(
        &self,
        mut files: Vec<SmallFile<'f>>,
        model: &PaybackModel,
    ) -> Vec<(Vec<&'f SourceFile>, f64)> {
        // Engines take files in the order of their names, if in any.
        files.sort_by_key(|small| (small.file.id.device, &small.file.path));
        let mut seen = HashSet::new();
        files.retain(|small| seen.insert(small.file.id));
        let (is_asked, mut due) = (self.mode != Mode::Background, Vec::new());
        let patience = self.cx.settings.settle.saturating_mul(PATIENCE_SETTLES).max(MIN_PATIENCE);
        for files in files.chunk_by(|a, b| a.file.id.device == b.file.id.device) {
            let members =
                |batch: &Batch| Vec::from_iter(batch.files.iter().map(|&at| files[at].file));
            let sum = |batch: &Batch, of: fn(&SmallFile) -> f64| {
                batch.files.iter().map(|&at| of(&files[at])).sum::<f64>()
            };
            for (loose, groups) in self.sets(files) {
                let has_waited =
                    |batch: &Batch| files[batch.files[0]].file.version.has_settled(patience);
                for batch in first_groups(&loose, is_asked || loose.iter().any(has_waited)) {
                    due.push((
                        members(&batch),
                        sum(&batch, |s| s.payback) / batch.files.len() as f64,
                    ));
                }
                for batch in merges(&groups, is_asked) {
                    // Each group costs a scan about as many seeks as one file without a layout does.
                    let count = batch.files.len() as f64;
                    let saved_ms =
                        self.plan.predicted.source_ms * (batch.groups - 1) as f64 / count;
                    let size = sum(&batch, |small| small.file.version.size as f64) / count;
                    let visits = sum(&batch, |small| small.cold_visits) / count;
                    let payback = model.payback(size as u64, visits, saved_ms, true);
                    due.extend((is_asked || payback >= 1.0).then(|| (members(&batch), payback)));
                }
            }
        }
        due
    }

    /// For each set of `files` that are read together, those that are in no group, and the groups.
    fn sets(&self, files: &[SmallFile]) -> Vec<(Vec<Batch>, Vec<Batch>)> {
        let bytes = |small: &SmallFile| self.share * small.file.version.size as f64;
        let mut groups = HashMap::<GroupId, Batch>::new();
        for (at, small) in files.iter().enumerate() {
            if let Some(batch) = small.group.map(|group| groups.entry(group).or_default()) {
                batch.files.push(at);
                (batch.bytes, batch.groups) = (batch.bytes + bytes(small), 1);
            }
        }
        let sets = self.table.together().sets(files.iter().map(|s| FileKey(s.file.id.inode)));
        let divide = |set: Vec<usize>| {
            let loose = set.iter().filter(|&&at| files[at].group.is_none());
            let loose =
                loose.map(|&at| Batch { files: vec![at], bytes: bytes(&files[at]), groups: 0 });
            let own = set.iter().filter_map(|&at| groups.remove(&files[at].group?));
            (loose.collect(), own.collect())
        };
        sets.into_iter().map(divide).collect()
    }

    /// Builds a group of `files` and puts it to use. Returns the space that each takes in it, or why
    /// it was left out.
    pub(super) fn build(
        &self,
        lister: &mut Lister,
        files: &[&SourceFile],
    ) -> Result<Vec<Result<u64, BuildError>>, BuildError> {
        let Self { cx, table, plan, models, mode, .. } = *self;
        let (mut members, mut refusals) = (Vec::new(), Vec::new());
        let mut throttle = cx.throttle(Some(table.name()), models, mode);
        for file in files {
            let requested = colfs_system::bytes_requested();
            let spec = lister.open_in(file, table).filter(|opened| opened.found == **file);
            let spec = spec.map_or(Err(BuildError::Changed), |opened| self.member(&opened));
            refusals.push(spec.map(|spec| members.push(spec)).err());
            let bytes = colfs_system::bytes_requested() - requested;
            throttle(DeviceWork { bytes, seeks: (bytes > 0).into() })?;
        }
        let (store, ids) = (&cx.server.store, (TableId::of(table.name()), plan.id));
        let mut built = store.build_group(&cx.server.source, &members, ids, throttle)?.into_iter();

        let first = members.iter().find_map(|member| {
            let layout = store.open_serving(member.file.id, &member.file.version)?;
            Some((lister.open_in(&member.file, table)?, layout))
        });
        if let Some((opened, layout)) = first
            && !judge(cx, plan, &opened, (&layout, Placement::Store), models, mode)
        {
            members.iter().for_each(|member| store.retire(member.file.id));
        }
        Ok(refusals
            .into_iter()
            .filter_map(|refusal| refusal.map(Err).or_else(|| built.next()))
            .collect())
    }

    /// What a group should hold of one file.
    fn member(&self, opened: &TableFile) -> Result<MemberSpec, BuildError> {
        let (Plan { blueprint, extras, .. }, TableFile { found, map, binding, .. }) =
            (self.plan, opened);
        if !found.version.has_settled(Duration::ZERO) {
            return Err(BuildError::Changed);
        }
        if self.cx.server.source.has_writers(found.id, &opened.file)? {
            return Err(BuildError::Busy);
        }
        let (metadata, sidecar) = metadata(self.cx, opened, extras);
        let budget = (self.share * found.version.size as f64) as u64;
        let cells = arrange_member(
            blueprint,
            map,
            |id| binding.index(id),
            &metadata,
            extras.overrun,
            budget,
        );
        Ok(MemberSpec {
            file: found.clone(),
            sidecar: sidecar.map(|(_, found)| found),
            row_groups: map.row_groups(),
            cells: cells.ok_or(BuildError::TooSmall)?,
        })
    }
}

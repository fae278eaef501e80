//! Brings files up to their table's plan, the best gain per byte first.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use colfs_plan::CostModels;
use colfs_workload::Table;
use tracing::info;

use super::models::assumed;
use super::survey::{Member, Survey};
use super::{Mode, Optimizer};
use crate::daemon::Standing;
use crate::daemon::control::Progress;
use crate::daemon::journal::{Building, Swap};
use crate::daemon::ledger::{Plan, table_id};
use crate::serve::{Server, access};
use crate::source::{FileVersion, SourceFile};
use crate::store::{BuildError, LayoutSpec, arrange, metadata_to_copy};

/// The seeks of a build beyond its transfers: metadata, the journal and syncs.
const BUILD_SEEKS: f64 = 20.0;
/// Building makes way for reviews this often.
const STINT: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(60);
/// `optimize` waits this long for a file that has only just changed.
const MAX_WAIT: Duration = Duration::from_secs(3);

/// A file whose device seeks this many times faster than the one planned for gets no layout.
const FASTER_DEVICE: f64 = 4.0;

/// A build that did not succeed, and need not be tried again yet.
pub struct Setback {
    version: FileVersion,
    plan: u64,
    /// `None` if it would fail the same way.
    retry: Option<Instant>,
}

/// Weighs the reads that a table's files can expect against the cost of building them.
pub struct Economy<'a> {
    server: &'a Server,
    devices: &'a CostModels,
    heat: f64,
    bytes: f64,
    /// A layout's size as a share of its file's.
    share: f64,
}

impl Economy<'_> {
    /// How many times over a build repays if each visit is `saved_ms` faster. A file is expected
    /// to be visited as often again as it has been, or as its table has been on average.
    pub fn payback(&self, file: &SourceFile, saved_ms: f64) -> f64 {
        let CostModels { source, store } = self.devices;
        let (size, copied) = (file.version.size as f64, self.share * file.version.size as f64);
        let own = self.server.visits.get(&file.id).map_or(0.0, |visits| *visits as f64);
        let visits = own.min(self.heat).max(self.heat * size / self.bytes.max(1.0));
        let build_ms = source.transfer_ms(copied)
            + store.transfer_ms(copied)
            + BUILD_SEEKS * store.access_ms();
        visits * saved_ms / build_ms
    }
}

struct Job<'a> {
    table: &'a Arc<Table>,
    plan: Arc<Plan>,
    devices: Arc<CostModels>,
    file: &'a SourceFile,
    /// Only its ctime has moved, so its layout is compared rather than rebuilt.
    recheck: bool,
    payback: f64,
}

impl<'a> Optimizer<'a> {
    pub(super) fn economy<'e>(
        &self,
        table: &Table,
        files: &[&SourceFile],
        devices: &'e CostModels,
        share: f64,
    ) -> Economy<'e>
    where
        'a: 'e,
    {
        let heat = table.heats(self.server.workload.now()).iter().map(|(_, heat)| heat).sum();
        let bytes = files.iter().map(|file| file.version.size as f64).sum();
        Economy { server: self.server, devices, heat, bytes, share }
    }

    /// Returns how many layouts it built.
    pub(super) fn build_all(
        &mut self,
        survey: &Survey,
        mode: Mode,
        progress: &mut dyn FnMut(Progress),
    ) -> usize {
        let tables = self.server.workload.tables();
        let share = self.share(survey, &[]);
        let mut jobs: Vec<Job> =
            tables.iter().flat_map(|t| self.jobs(t, survey, share, mode)).collect();
        jobs.sort_by(|a, b| b.payback.total_cmp(&a.payback));

        let (started, mut built) = (Instant::now(), 0);
        for (done, job) in jobs.iter().enumerate() {
            let orders = &self.daemon.orders;
            if orders.is_halted()
                || (mode == Mode::Background && (orders.is_wanted() || started.elapsed() > STINT))
            {
                self.next_survey = Instant::now();
                return built;
            }
            progress(Progress { task: "building".into(), done, total: jobs.len() });
            *self.daemon.journal.building.lock() = Some(Building {
                table: job.table.name().into(),
                path: job.file.path.to_string_lossy().into(),
                queued: jobs.len() - done - 1,
            });
            // The first layout of a plan may have measured badly and ended it.
            if self.daemon.ledger.plan(job.table).is_some_and(|plan| plan.id == job.plan.id) {
                built += usize::from(self.attempt(job, share, mode));
            }
        }
        // What is still to do decides each table's standing.
        if !jobs.is_empty() {
            // A swap in place makes a file another.
            let survey = if self.daemon.settings.in_place { &self.survey(&[]) } else { survey };
            tables.iter().for_each(|table| drop(self.jobs(table, survey, share, Mode::Background)));
        }
        built
    }

    /// What a table needs now. Also sets its standing by that.
    fn jobs<'j>(
        &mut self,
        table: &'j Arc<Table>,
        survey: &'j Survey,
        share: f64,
        mode: Mode,
    ) -> Vec<Job<'j>> {
        let Some(plan) = self.daemon.ledger.plan(table) else { return Vec::new() };
        self.note_share(table, &plan, share);
        // A plan for the store is neither made nor measured for this, and is soon replaced.
        if self.daemon.settings.in_place && !plan.in_place {
            return Vec::new();
        }
        let asked = if plan.forced { Some(assumed()) } else { None };
        let Some(devices) = self.devices_of_table(table, survey, Mode::Background).ok().or(asked)
        else {
            return Vec::new();
        };
        let devices = Arc::new(devices);
        let files: Vec<&SourceFile> =
            survey.files_near(table).iter().filter(|f| self.may_belong(f, table)).collect();
        let bytes: f64 = files.iter().map(|file| file.version.size as f64).sum();
        let share = self
            .daemon
            .ledger
            .course(table)
            .outlook
            .map_or(plan.share, |o| o.bytes as f64 / bytes.max(1.0));
        let moves = plan.in_place && self.daemon.ledger.course(table).not_in_place.is_none();
        let economy =
            self.economy(table, &files, &devices, if moves { 1.0 } else { share.min(plan.share) });

        let (mut jobs, mut standing) = (Vec::new(), Standing::Optimized);
        for &file in &files {
            // A layout that cannot be read is as good as none, and a build takes its place.
            let layout = self.server.store.header(file.id).unwrap_or(None);
            let layout = layout.filter(|header| header.source.matches_but_for_ctime(&file.version));
            let marker = survey.replaced.get(&file.id);
            let is_slow = |own: CostModels| {
                FASTER_DEVICE * own.source.access_ms() >= devices.source.access_ms()
            };
            let may_gain = plan.forced || self.devices_of_file(file).is_some_and(is_slow);
            if !may_gain || (marker.is_some() && !self.daemon.settings.in_place) {
                continue;
            }
            let has_layout = layout.is_some() || marker.is_some();
            let before_ms = if has_layout { plan.previous_ms } else { plan.predicted.source_ms };
            let payback = economy.payback(file, before_ms - plan.predicted.layout_ms);
            let is_new = !has_layout && SystemTime::from(file.version.ctime) > plan.made;
            let wanted = mode != Mode::Background || plan.requested || is_new || payback >= 1.0;
            // A file with two names may be in two tables, and stays with the first.
            let is_foreign =
                |table_of: u64| table_of != table_id(table) && survey.linked.contains(&file.id);
            let outdated = layout.is_none_or(|h| h.plan != plan.id && !is_foreign(h.table))
                && marker.is_none_or(|marker| marker.plan != plan.id);
            let build = (wanted && outdated) || self.daemon.settings.rebuild_forever;
            let recheck = !build && layout.is_some_and(|header| header.source != file.version);

            if !build && !recheck {
                standing = if outdated { Standing::NotRepaid } else { standing };
            } else if mode == Mode::Background && self.is_set_back(file, &plan) {
                standing = Standing::Incomplete;
            } else if mode == Mode::Background
                && !file.version.time_until_settled(self.daemon.settings.settle).is_zero()
            {
                standing = Standing::Settling;
            } else {
                let (plan, devices) = (plan.clone(), devices.clone());
                jobs.push(Job { table, plan, devices, file, recheck, payback });
            }
        }
        let mut course = self.daemon.ledger.course(table);
        course.files = Some(files.len());
        let markers = files.iter().filter_map(|file| survey.replaced.get(&file.id));
        course.replaced =
            markers.fold((0, 0), |(n, bytes), marker| (n + 1, bytes + marker.extra_bytes()));
        course.standing = if jobs.is_empty() { standing } else { Standing::Building };
        jobs
    }

    fn is_set_back(&self, file: &SourceFile, plan: &Plan) -> bool {
        self.memory.setbacks.get(&file.id).is_some_and(|setback| {
            (setback.version, setback.plan) == (file.version, plan.id)
                && setback.retry.is_none_or(|retry| Instant::now() < retry)
        })
    }

    /// Returns whether it built a layout.
    fn attempt(&mut self, job: &Job, share: f64, mode: Mode) -> bool {
        let Job { table, plan, devices, file, .. } = job;
        let wait = file.version.time_until_settled(Duration::ZERO);
        std::thread::sleep(if wait < MAX_WAIT { wait } else { Duration::ZERO });
        let member = self.member(file, table).filter(|member| member.found == **file);
        let Some(member) =
            member.filter(|_| file.version.time_until_settled(Duration::ZERO).is_zero())
        else {
            let retry = Some(Instant::now() + RETRY);
            self.memory
                .setbacks
                .insert(file.id, Setback { version: file.version, plan: plan.id, retry });
            return false;
        };

        let (source, store) = (&self.server.source, &self.server.store);
        let budget = (share * member.original().size() as f64) as u64;
        let result = match job.recheck {
            true => store.recheck(source, (&member.file, file), self.pacer(devices, mode)),
            false => self.build(job, &member, budget, devices, mode),
        };
        match &result {
            Err(_) if self.daemon.orders.is_halted() => return false,
            Err(error @ (BuildError::Io(_) | BuildError::NoRoom)) => self.report(&file.path, error),
            Err(error) => _ = source.note_left_alone(&file.path, Some(error.to_string())),
            Ok(()) => {}
        }
        let retry = match result {
            Ok(()) => {
                // A build leaves a note of its own.
                if self.memory.setbacks.remove(&file.id).is_some() && job.recheck {
                    source.note_left_alone(&file.path, None);
                }
                return !job.recheck;
            }
            Err(BuildError::TooSmall | BuildError::Unsafe(_)) => None,
            Err(BuildError::Busy | BuildError::Listed | BuildError::Changed) => {
                Some(self.daemon.settings.settle.max(Duration::from_secs(1)))
            }
            Err(BuildError::Io(_) | BuildError::NoRoom) => Some(RETRY),
        };
        let retry = retry.and_then(|retry| Instant::now().checked_add(retry));
        self.memory
            .setbacks
            .insert(file.id, Setback { version: file.version, plan: plan.id, retry });
        false
    }

    fn build(
        &self,
        job: &Job,
        member: &Member,
        budget: u64,
        devices: &CostModels,
        mode: Mode,
    ) -> Result<(), BuildError> {
        let (Job { table, plan, .. }, found) = (job, &member.found);
        let replaced = self
            .daemon
            .settings
            .in_place
            .then(|| self.replace(plan, member, budget, devices, mode));
        let (bytes, note) = match replaced {
            Some(Ok(None)) => return Ok(()),
            Some(Ok(Some(bytes))) => (bytes, None),
            Some(Err(why @ (BuildError::Unsafe(_) | BuildError::TooSmall)))
                if member.embedded.is_none() =>
            {
                let note = format!("not reordered in place, because {why}");
                let stored = self.store(plan, member, budget, devices, mode);
                let too_small = |error| match error {
                    BuildError::TooSmall => {
                        BuildError::Unsafe(format!("{note}; too small for a layout in the store"))
                    }
                    error => error,
                };
                (stored.map_err(too_small)?, Some(note))
            }
            Some(Err(error)) => return Err(error),
            None if member.embedded.is_some() => return Ok(()),
            None => (self.store(plan, member, budget, devices, mode)?, None),
        };
        info!(path = ?found.path, "swapped in a layout");
        self.server.source.note_left_alone(&found.path, note);
        let path = found.path.to_string_lossy().into();
        self.daemon.journal.add(Swap {
            time: access::now(),
            table: table.name().into(),
            path,
            bytes,
        });
        self.daemon.ledger.course(table).builds += 1;
        Ok(())
    }

    /// Builds a layout in the store, and returns its size.
    fn store(
        &self,
        plan: &Plan,
        member: &Member,
        budget: u64,
        devices: &CostModels,
        mode: Mode,
    ) -> Result<u64, BuildError> {
        let (Member { file, found, map, binding, .. }, store) = (member, &self.server.store);
        let metadata = metadata_to_copy(map, binding.table().learned().tail_probe);
        let extents = arrange(&plan.blueprint, map, |id| binding.index(id), metadata, budget);
        let (span, table) = (plan.blueprint.span, table_id(binding.table()));
        let spec = LayoutSpec { extents, span, table, plan: plan.id };
        store.build(&self.server.source, (file, found), spec, self.pacer(devices, mode))?;

        let Some(layout) = store.layout(found.id)? else { return Ok(0) };
        if !self.judge(plan, member, &layout, devices, mode) {
            store.retire(found.id);
        }
        Ok(layout.header.file_bytes())
    }
}

//! Builds the layouts that tables' plans call for, a file of each table in turn.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use colfs_plan::{CostModels, Placement};
use colfs_workload::Table;
use tracing::info;

use super::commands::Progress;
use super::context::Context;
use super::gather;
use super::groups::{Groups, SmallFile};
use super::listing::{FileListing, Lister};
use super::models::assumed;
use super::placement::{Build, Placed, copied_share, may_replace};
use super::policy::{BuildCost, Mode, PaybackModel, Wait};
use super::recent::{Building, Swap};
use super::state::{Event, Phase, Plan};
use super::tables::InPlaceTotals;
use crate::serve::access;
use crate::source::{FileId, FileVersion, SourceFile};
use crate::store::{BuildError, PlanId, TableId};

/// Background building stops after this long, so that new files and garbage get a turn.
const BUILD_TIME_SLICE: Duration = Duration::from_secs(20);
/// How long to wait before retrying a file that could not be opened or built.
const RETRY: Duration = Duration::from_secs(60);

/// A file whose device seeks this many times faster than the one planned for gets no layout.
const FASTER_DEVICE: f64 = 4.0;

/// A failed build of one file version to one plan, and when to try it again.
pub(super) struct Backoff {
    version: FileVersion,
    plan: PlanId,
    /// When to retry, or `None` if it would fail the same way.
    retry: Option<Instant>,
}

/// What a job does.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Work {
    /// Builds a file's own layout.
    Layout,
    /// Compares a file with its layout, since only its ctime has changed.
    Recheck,
    /// Builds a group of small files.
    Group,
}

/// A layout that is to be built or checked.
struct Job<'a> {
    table: &'a Arc<Table>,
    plan: Arc<Plan>,
    models: Arc<CostModels>,
    /// One file, or the members of a group.
    files: Vec<&'a SourceFile>,
    work: Work,
    /// How many times over the build is expected to repay its cost.
    payback: f64,
    cost: BuildCost,
    /// The fraction of each file's size that its layout may take.
    share: f64,
    priority: i32,
}

/// One round of building.
pub(super) struct Builder<'a> {
    pub cx: &'a Context,
    pub lister: &'a mut Lister,
    pub backoffs: &'a mut HashMap<FileId, Backoff>,
}

impl Builder<'_> {
    /// Runs the builds that `tables` need. Returns how many files got a layout, and whether it
    /// finished without being interrupted.
    pub(super) fn build_all(
        &mut self,
        (tables, listing): (&[Arc<Table>], &FileListing),
        mode: Mode,
        progress: &mut dyn FnMut(Progress),
    ) -> (usize, bool) {
        let listed: HashSet<FileId> = listing.files().map(|file| file.id).collect();
        self.backoffs.retain(|id, _| listed.contains(id));
        let shares = &listing.shares(self.cx);
        let mut jobs: Vec<(usize, Job)> = Vec::new();
        for table in tables {
            let mut own = self.jobs(table, listing, shares, mode);
            own.sort_by(|a, b| b.payback.total_cmp(&a.payback));
            jobs.extend(own.into_iter().enumerate());
        }
        jobs.sort_by(|(a_turn, a), (b_turn, b)| {
            b.priority
                .cmp(&a.priority)
                .then(a_turn.cmp(b_turn))
                .then(b.payback.total_cmp(&a.payback))
        });
        let queue = jobs.iter().map(|(_, job)| (TableId::of(job.table.name()), job.cost));
        self.cx.recent.set_queue(queue.collect());

        let (started, mut built) = (Instant::now(), 0);
        for (done, (turn, job)) in jobs.iter().enumerate() {
            let commands = &self.cx.commands;
            // A new plan joins the queue once every table that is in it has had a turn.
            let is_outdated =
                || started.elapsed() > BUILD_TIME_SLICE || self.cx.has_new_plans.load(Relaxed);
            let is_due_again =
                || self.cx.has_new_config.load(Relaxed) || (*turn > 0 && is_outdated());
            if self.cx.is_held(mode)
                || (mode == Mode::Background && (commands.has_waiting() || is_due_again()))
            {
                return (built, false);
            }
            progress(Progress { task: "building".into(), done, total: jobs.len() });
            self.cx.recent.set_building(Some(Building {
                table: job.table.name().into(),
                path: job.files[0].path.to_string_lossy().into(),
                queued: jobs.len() - done - 1,
            }));
            // The plan may have been rejected since, if its first layout measured slower than the
            // source.
            if self.cx.tables.plan(job.table).is_some_and(|plan| plan.id == job.plan.id) {
                built += self.attempt(job, mode);
            }
        }
        // Update each table's phase from the work that is left.
        if !jobs.is_empty() {
            // Replacing a file gives it a new inode, which the listing does not know.
            let listing = if may_replace(self.cx) { &self.lister.list(&[], mode) } else { listing };
            tables
                .iter()
                .for_each(|table| drop(self.jobs(table, listing, shares, Mode::Background)));
        }
        (built, true)
    }

    /// The builds that a table needs now. Also updates the table's phase to match.
    fn jobs<'j>(
        &mut self,
        table: &'j Arc<Table>,
        listing: &'j FileListing,
        shares: &HashMap<TableId, f64>,
        mode: Mode,
    ) -> Vec<Job<'j>> {
        let plan = self.cx.tables.plan(table).filter(|_| listing.covers(table));
        let Some((plan, &share)) = plan.zip(shares.get(&TableId::of(table.name()))) else {
            return Vec::new();
        };
        let config = self.cx.server.config().of(table);
        self.cx.schedules.note_share(table, &plan, share);
        // A plan made for the store was not designed or measured for in-place use. A review will
        // soon replace it.
        if may_replace(self.cx) && plan.placement != self.cx.settings.placement {
            return Vec::new();
        }
        let asked = if plan.forced { Some(assumed()) } else { None };
        let Some(models) = self
            .cx
            .calibrator
            .of_table(&self.cx.server, listing.files_near(table), Mode::Background)
            .ok()
            .or(asked)
        else {
            return Vec::new();
        };
        let models = Arc::new(models);
        let files = self.lister.files_of(table, listing);
        let mut wanted: Vec<_> = listing.wanted(table).collect();
        wanted.retain(|(file, _)| self.lister.may_belong(file, table));
        let table_bytes = wanted.iter().map(|(file, _)| file.version.size as f64).sum();
        let own_model = self.payback_model(table, &plan, table_bytes, &models);
        let group_size =
            gather::group_size(table, wanted.iter().map(|&(file, _)| file), share, Some(&plan));
        let group_model = group_size.map(|files| PaybackModel {
            copied_share: own_model.copied_share.min(plan.share),
            files,
            ..own_model
        });
        let job = |files: Vec<&'j SourceFile>, work, payback| Job {
            cost: {
                let model =
                    group_model.as_ref().filter(|_| work == Work::Group).unwrap_or(&own_model);
                files.iter().map(|file| model.cost(file.version.size)).sum()
            },
            share,
            priority: config.priority,
            table,
            plan: plan.clone(),
            models: models.clone(),
            files,
            work,
            payback,
        };

        let (mut jobs, mut small, mut phase) = (Vec::new(), Vec::new(), Phase::Optimized);
        let (mut best_payback, mut settles_in) = (None::<f64>, Duration::ZERO);
        for (file, demand) in wanted {
            // An unreadable layout counts as missing, so that it is rebuilt.
            let layout = self.cx.server.store.header(file.id).unwrap_or(None);
            let layout = layout.filter(|header| header.source.matches_but_for_ctime(&file.version));
            let marker = listing.replaced.get(&file.id);
            let is_slow = |own: CostModels| {
                FASTER_DEVICE * own.source.access_ms() >= models.source.access_ms()
            };
            let may_gain = plan.forced || self.cx.models_of_file(file).is_some_and(is_slow);
            if !may_gain || (marker.is_some() && !may_replace(self.cx)) {
                continue;
            }
            let has_layout = layout.is_some() || marker.is_some();
            let before_ms = if has_layout { plan.previous_ms } else { plan.predicted.source_ms };
            let as_member =
                group_model.as_ref().filter(|_| gather::is_small(file) && marker.is_none());
            let payback = as_member.unwrap_or(&own_model).payback(
                file.version.size,
                demand.cold_visits,
                before_ms - plan.predicted.layout_ms,
                has_layout,
            );
            let is_new =
                !has_layout && demand.is_cold && SystemTime::from(file.version.ctime) > plan.made;
            let needs_no_payback =
                (plan.requested || is_new || config.is_pinned) && !demand.is_minor;
            let wanted = mode != Mode::Background || needs_no_payback || payback >= 1.0;
            // A hard-linked file may be in two tables. It keeps the layout of whichever built one
            // first.
            let is_foreign = |table_of: TableId| {
                table_of != TableId::of(table.name()) && listing.linked.contains(&file.id)
            };
            let outdated = layout.is_none_or(|h| h.plan != plan.id && !is_foreign(h.table))
                && marker.is_none_or(|marker| marker.plan != plan.id);
            let build = (wanted && outdated) || self.cx.settings.rebuild_forever;
            let recheck = !build && layout.is_some_and(|header| header.source != file.version);

            let small_file =
                |group| SmallFile { file, group, cold_visits: demand.cold_visits, payback };
            if !build && !recheck {
                let member = self.cx.server.store.member(file.id).filter(|_| {
                    !outdated && (mode != Mode::Background || !self.is_backing_off(file, &plan))
                });
                small.extend(
                    as_member.and(member).map(|(member, _)| small_file(Some(member.group))),
                );
                if outdated && !demand.is_minor {
                    phase = Phase::Waiting(Wait::NotRepaid);
                    best_payback = Some(payback.max(best_payback.unwrap_or(0.0)));
                }
            } else if mode == Mode::Background && self.is_backing_off(file, &plan) {
                phase = Phase::Incomplete;
            } else if mode == Mode::Background
                && let wait = file.version.time_until_settled(self.cx.settings.settle)
                && !wait.is_zero()
            {
                (phase, settles_in) = (Phase::Settling, wait.max(settles_in));
            } else if build && as_member.is_some() {
                // It may have to wait for others.
                phase = Phase::Settling;
                small.push(small_file(None));
            } else {
                jobs.push(job(
                    vec![file],
                    if recheck { Work::Recheck } else { Work::Layout },
                    payback,
                ));
            }
        }
        if let Some(model) = &group_model {
            let groups = Groups { cx: self.cx, table, plan: &plan, models: &models, share, mode };
            let due = groups.due(small, model).into_iter();
            jobs.extend(due.map(|(files, payback)| job(files, Work::Group, payback)));
        }
        let in_place =
            InPlaceTotals::of(files.iter().filter_map(|file| listing.replaced.get(&file.id)));
        let mut record = self.cx.tables.record(table);
        (record.in_place, record.files) = (in_place, Some(files.len()));
        record.payback = best_payback.unwrap_or(record.payback);
        record.settles_at = SystemTime::now().checked_add(settles_in);
        drop(record);
        self.cx.tables.apply_to_plan(
            table,
            plan.id,
            Event::Progressed(if jobs.is_empty() { phase } else { Phase::Building }),
        );
        jobs
    }

    /// The payback model for builds to `plan`, using the latest estimate of the space that it
    /// takes.
    fn payback_model<'m>(
        &self,
        table: &Table,
        plan: &Plan,
        table_bytes: f64,
        models: &'m CostModels,
    ) -> PaybackModel<'m> {
        let record = self.cx.tables.record(table);
        let share = record.estimate.map_or(plan.share, |e| e.bytes as f64 / table_bytes.max(1.0));
        let placement =
            if record.not_in_place.is_none() { plan.placement } else { Placement::Store };
        PaybackModel {
            models,
            copied_share: copied_share(placement, share.min(plan.share)),
            files: 1,
        }
    }

    fn is_backing_off(&self, file: &SourceFile, plan: &Plan) -> bool {
        self.backoffs.get(&file.id).is_some_and(|backoff| {
            (backoff.version, backoff.plan) == (file.version, plan.id)
                && backoff.retry.is_none_or(|retry| Instant::now() < retry)
        })
    }

    /// Runs one job, and sets a backoff for each file that it fails on. Returns how many files got a
    /// layout.
    fn attempt(&mut self, job: &Job, mode: Mode) -> usize {
        job.files.iter().for_each(|file| _ = file.version.wait_until_telling());
        match job.work {
            Work::Group => self.attempt_group(job, mode),
            Work::Layout | Work::Recheck => self.attempt_file(job, mode).into(),
        }
    }

    fn attempt_group(&mut self, job: &Job, mode: Mode) -> usize {
        let (Job { table, plan, models, files, .. }, cx) = (job, self.cx);
        let outcomes = match (Groups { cx, table, plan, models, share: job.share, mode })
            .build(self.lister, files)
        {
            Ok(outcomes) => outcomes,
            Err(error) => {
                files.iter().for_each(|file| self.back_off(file, plan, &error));
                return 0;
            }
        };
        let (mut built, mut bytes) = (Vec::new(), 0);
        for (file, outcome) in files.iter().zip(outcomes) {
            match outcome {
                Ok(added) => {
                    self.backoffs.remove(&file.id);
                    cx.server.source.note_left_alone(&file.path, None);
                    built.push(&file.path);
                    bytes += added;
                }
                Err(error) => self.back_off(file, plan, &error),
            }
        }
        built.first().inspect(|first| self.record(table, first, built.len(), bytes));
        built.len()
    }

    fn attempt_file(&mut self, job: &Job, mode: Mode) -> bool {
        let (Job { table, plan, models, .. }, file) = (job, job.files[0]);
        let opened = self.lister.open_in(file, table).filter(|opened| opened.found == *file);
        let Some(opened) = opened.filter(|_| file.version.has_settled(Duration::ZERO)) else {
            self.retry(file, plan, Some(RETRY));
            return false;
        };

        let (cx, is_recheck) = (self.cx, job.work == Work::Recheck);
        let (source, store) = (&cx.server.source, &cx.server.store);
        let budget = (job.share * opened.content().size() as f64) as u64;
        let result = match is_recheck {
            true => store
                .recheck(
                    source,
                    (&opened.file, file),
                    cx.throttle(Some(table.name()), models, mode),
                )
                .map(|()| None),
            false => Build { cx, plan, opened: &opened, budget, models, mode }.run(),
        };
        let Ok(placed) = result.inspect_err(|error| self.back_off(file, plan, error)) else {
            return false;
        };
        if self.backoffs.remove(&file.id).is_some() && is_recheck {
            source.note_left_alone(&file.path, None);
        }
        if let Some(Placed { added_bytes, note }) = placed {
            source.note_left_alone(&file.path, note);
            self.record(table, &file.path, 1, added_bytes);
        }
        !is_recheck
    }

    /// Reports why `file` did not get its layout, and sets when it is tried again.
    fn back_off(&mut self, file: &SourceFile, plan: &Plan, error: &BuildError) {
        match error {
            _ if self.cx.commands.is_halted() => return,
            // The quiet hours have begun.
            BuildError::Io(error) if error.kind() == std::io::ErrorKind::Interrupted => return,
            BuildError::Io(_) | BuildError::NoRoom => self.cx.report(&file.path, error),
            _ => _ = self.cx.server.source.note_left_alone(&file.path, Some(error.to_string())),
        }
        let pause = match error {
            BuildError::TooSmall | BuildError::Unsafe(_) => None,
            BuildError::Busy | BuildError::Listed | BuildError::Changed => {
                Some(self.cx.settings.settle.max(Duration::from_secs(1)))
            }
            BuildError::Io(_) | BuildError::NoRoom => Some(RETRY),
        };
        self.retry(file, plan, pause);
    }

    /// Has `file` tried again after a `pause`, or with none, only once it or the plan has changed.
    fn retry(&mut self, file: &SourceFile, plan: &Plan, pause: Option<Duration>) {
        let retry = pause.and_then(|pause| Instant::now().checked_add(pause));
        self.backoffs.insert(file.id, Backoff { version: file.version, plan: plan.id, retry });
    }

    /// Records a swap for `status` and the web page. `path` is the first of its `files`.
    fn record(&self, table: &Table, path: &Path, files: usize, bytes: u64) {
        info!(?path, files, "swapped in a layout");
        let (name, path) = (table.name().into(), path.to_string_lossy().into());
        self.cx.recent.add(Swap { time: access::now(), table: name, path, files, bytes });
        let mut record = self.cx.tables.record(table);
        record.builds += files as u64;
        record.bytes_built += bytes;
    }
}

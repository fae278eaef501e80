//! Brings files up to their table's plan, the best gain per byte first.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use tracing::{info, warn};

use super::survey::{Member, Survey};
use super::{Mode, Optimizer, Outcome};
use crate::daemon::Standing;
use crate::daemon::control::Progress;
use crate::daemon::journal::{Building, Swap};
use crate::daemon::ledger::{Plan, table_id};
use crate::device::Devices;
use crate::serve::{Server, access};
use crate::source::{Found, Stamp};
use crate::store::{BuildError, Recipe, arrange, metadata_to_copy};
use crate::workload::Table;

/// The seeks of a build beyond its transfers: metadata, the journal and syncs.
const BUILD_SEEKS: f64 = 20.0;
/// Building makes way for reviews this often.
const STINT: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(60);
/// `optimize` waits this long for a file that has only just changed.
const MAX_WAIT: Duration = Duration::from_secs(3);

/// A build that did not succeed, and need not be tried again yet.
pub struct Setback {
    stamp: Stamp,
    plan: u64,
    /// `None` if it would fail the same way.
    retry: Option<Instant>,
}

/// Weighs the reads that a table's files can expect against the cost of building them.
pub struct Economy<'a> {
    server: &'a Server,
    devices: &'a Devices,
    heat: f64,
    bytes: f64,
    /// A layout's size as a share of its file's.
    share: f64,
}

impl Economy<'_> {
    /// How many times over a build repays if each visit is `saved_ms` faster. A file is expected
    /// to be visited as often again as it has been, or as its table has been on average.
    pub fn payback(&self, file: &Found, saved_ms: f64) -> f64 {
        let Devices { source, store } = self.devices;
        let (size, copied) = (file.stamp.size as f64, self.share * file.stamp.size as f64);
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
    file: &'a Found,
    /// Only its ctime has moved, so its layout is compared rather than rebuilt.
    recheck: bool,
    payback: f64,
}

impl<'a> Optimizer<'a> {
    pub(super) fn economy<'e>(
        &self,
        table: &Table,
        files: &[&Found],
        devices: &'e Devices,
        share: f64,
    ) -> Economy<'e>
    where
        'a: 'e,
    {
        let heat = table.heats(self.server.workload.now()).iter().map(|(_, heat)| heat).sum();
        let bytes = files.iter().map(|file| file.stamp.size as f64).sum();
        Economy { server: self.server, devices, heat, bytes, share }
    }

    pub(super) fn build_all(
        &mut self,
        survey: &Survey,
        devices: &Devices,
        mode: Mode,
        progress: &mut dyn FnMut(Progress),
    ) -> Outcome {
        let tables = self.server.workload.tables();
        let share = self.share(survey, &[]);
        let mut jobs: Vec<Job> =
            tables.iter().flat_map(|t| self.jobs(t, survey, share, devices, mode)).collect();
        jobs.sort_by(|a, b| b.payback.total_cmp(&a.payback));

        let (started, mut outcome) = (Instant::now(), Outcome::default());
        for (done, job) in jobs.iter().enumerate() {
            let orders = &self.daemon.orders;
            if orders.is_halted()
                || (mode == Mode::Background && (orders.is_wanted() || started.elapsed() > STINT))
            {
                self.next_survey = Instant::now();
                return outcome;
            }
            progress(Progress { task: "building".into(), done, total: jobs.len() });
            *self.daemon.journal.building.lock() = Some(Building {
                table: job.table.name().into(),
                path: job.file.path.to_string_lossy().into(),
                queued: jobs.len() - done - 1,
            });
            // The first layout of a plan may have measured badly and ended it.
            if self.daemon.ledger.plan(job.table).is_some_and(|plan| plan.id == job.plan.id) {
                self.attempt(job, share, devices, mode, &mut outcome);
            }
        }
        // What is still to do decides each table's standing.
        if !jobs.is_empty() {
            tables
                .iter()
                .for_each(|table| drop(self.jobs(table, survey, share, devices, Mode::Background)));
        }
        outcome
    }

    /// What a table needs now. Also sets its standing by that.
    fn jobs<'j>(
        &mut self,
        table: &'j Arc<Table>,
        survey: &'j Survey,
        share: f64,
        devices: &Devices,
        mode: Mode,
    ) -> Vec<Job<'j>> {
        let Some(plan) = self.daemon.ledger.plan(table) else { return Vec::new() };
        self.note_share(table, &plan, share);
        let files: Vec<&Found> =
            survey.files_near(table).iter().filter(|f| self.may_belong(f, table)).collect();
        let bytes: f64 = files.iter().map(|file| file.stamp.size as f64).sum();
        let share = self
            .daemon
            .ledger
            .course(table)
            .outlook
            .map_or(plan.share, |o| o.bytes as f64 / bytes.max(1.0));
        let economy = self.economy(table, &files, devices, share.min(plan.share));

        let (mut jobs, mut standing) = (Vec::new(), Standing::Optimized);
        for &file in &files {
            let layout =
                self.server.store.header(file.id).filter(|h| h.source.resembles(&file.stamp));
            let before_ms =
                if layout.is_some() { plan.previous_ms } else { plan.predicted.source_ms };
            let payback = economy.payback(file, before_ms - plan.predicted.layout_ms);
            let is_new = layout.is_none() && SystemTime::from(file.stamp.ctime) > plan.made;
            let wanted = mode != Mode::Background || plan.requested || is_new || payback >= 1.0;
            // A file with two names may be in two tables, and stays with the first.
            let is_foreign =
                |table_of: u64| table_of != table_id(table) && survey.linked.contains(&file.id);
            let outdated = layout.is_none_or(|h| h.plan != plan.id && !is_foreign(h.table));
            let build = (wanted && outdated) || self.daemon.settings.rebuild_forever;
            let recheck = !build && layout.is_some_and(|header| header.source != file.stamp);

            if !build && !recheck {
                standing = if outdated { Standing::NotRepaid } else { standing };
            } else if mode == Mode::Background && self.is_set_back(file, &plan) {
                standing = Standing::Incomplete;
            } else if mode == Mode::Background
                && !file.stamp.time_to_settle(self.daemon.settings.settle).is_zero()
            {
                standing = Standing::Settling;
            } else {
                jobs.push(Job { table, plan: plan.clone(), file, recheck, payback });
            }
        }
        let mut course = self.daemon.ledger.course(table);
        course.files = Some(files.len());
        course.standing = if jobs.is_empty() { standing } else { Standing::Building };
        jobs
    }

    fn is_set_back(&self, file: &Found, plan: &Plan) -> bool {
        self.memory.setbacks.get(&file.id).is_some_and(|setback| {
            (setback.stamp, setback.plan) == (file.stamp, plan.id)
                && setback.retry.is_none_or(|retry| Instant::now() < retry)
        })
    }

    fn attempt(
        &mut self,
        job: &Job,
        share: f64,
        devices: &Devices,
        mode: Mode,
        outcome: &mut Outcome,
    ) {
        let Job { table, plan, file, .. } = job;
        let wait = file.stamp.time_to_settle(Duration::ZERO);
        std::thread::sleep(if wait < MAX_WAIT { wait } else { Duration::ZERO });
        let member = self.member(file, table).filter(|member| member.found == **file);
        let Some(member) = member.filter(|_| file.stamp.time_to_settle(Duration::ZERO).is_zero())
        else {
            let retry = Some(Instant::now() + RETRY);
            self.memory
                .setbacks
                .insert(file.id, Setback { stamp: file.stamp, plan: plan.id, retry });
            return;
        };

        let (source, store) = (&self.server.source, &self.server.store);
        let budget = (share * file.stamp.size as f64) as u64;
        let result = match job.recheck {
            true => store.recheck(source, (&member.file, file), self.pacer(devices, mode)),
            false => self
                .build(job, &member, budget, devices, mode)
                .inspect(|()| outcome.files_built += 1),
        };

        source.note_left_alone(&file.path, result.as_ref().err().map(BuildError::to_string));
        let retry = match result {
            Ok(()) => {
                self.memory.setbacks.remove(&file.id);
                return;
            }
            Err(BuildError::TooSmall) => None,
            Err(BuildError::Busy | BuildError::Changed) => {
                Some(self.daemon.settings.settle.max(Duration::from_secs(1)))
            }
            Err(_) if self.daemon.orders.is_halted() => return,
            Err(error) => {
                warn!(path = ?file.path, %error, "cannot build a layout");
                outcome.failures.push(format!("{}: {error}", file.path.display()));
                Some(RETRY)
            }
        };
        let retry = retry.and_then(|retry| Instant::now().checked_add(retry));
        self.memory.setbacks.insert(file.id, Setback { stamp: file.stamp, plan: plan.id, retry });
    }

    fn build(
        &self,
        job: &Job,
        member: &Member,
        budget: u64,
        devices: &Devices,
        mode: Mode,
    ) -> Result<(), BuildError> {
        let (Job { table, plan, .. }, Member { file, found, map, binding }) = (job, member);
        let metadata = metadata_to_copy(map, table.learned().tail_probe);
        let extents = arrange(&plan.blueprint, map, |id| binding.index(id), metadata, budget);
        let recipe =
            Recipe { extents, span: plan.blueprint.span, table: table_id(table), plan: plan.id };
        self.server.store.build(
            &self.server.source,
            (file, found),
            recipe,
            self.pacer(devices, mode),
        )?;
        info!(path = ?found.path, "swapped in a layout");
        self.daemon.journal.add(Swap {
            time: access::now(),
            table: table.name().into(),
            path: found.path.to_string_lossy().into(),
            bytes: self.server.store.header(found.id).map_or(0, |header| header.file_bytes()),
        });

        let unmeasured = {
            let mut course = self.daemon.ledger.course(table);
            course.builds += 1;
            course.measured.is_none()
        };
        if unmeasured {
            self.judge(plan, member, devices, mode);
        }
        Ok(())
    }
}

//! What has been decided for each table, and saving it along with what was learned.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use colfs_plan::{Blueprint, CostModels, Costs, Shape};
use colfs_workload::{Learned, Table};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use tracing::warn;
use twox_hash::XxHash3_64;

use super::Standing;
use crate::serve::Server;

const PREFIX: &str = "table-";

/// A blueprint that layouts are built to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub id: u64,
    pub blueprint: Blueprint,
    /// The budget that it was made for, as a share of each file.
    pub share: f64,
    pub predicted: Costs,
    /// The modelled cost of a visit under the plan before it.
    pub previous_ms: f64,
    pub made: SystemTime,
    /// Asked for with `optimize`, so every file gets it whether or not that repays.
    pub requested: bool,
    /// Asked for with `--force`, so it stays whatever it measures.
    pub forced: bool,
    /// Made under `--in-place`.
    #[serde(default)]
    pub in_place: bool,
}

/// A plan that measured worse than its source.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rejected {
    pub blueprint: Blueprint,
    pub devices: CostModels,
}

/// The latest prediction for a table, whether or not it was acted on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Outlook {
    pub gain: f64,
    pub bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Course {
    pub plan: Option<Arc<Plan>>,
    /// What to go back to if `plan` measures badly.
    #[serde(skip)]
    pub previous: Option<Arc<Plan>>,
    pub rejected: Option<Arc<Rejected>>,
    pub outlook: Option<Outlook>,
    /// On the device, for the current plan or the rejected one.
    pub measured: Option<Costs>,
    pub standing: Standing,
    /// It lost its plan, and its files are to be restored.
    #[serde(default)]
    pub to_restore: bool,
    /// Why `--in-place` leaves most of its files alone.
    #[serde(default)]
    pub not_in_place: Option<String>,
    /// The files that have been reordered in place, and the extra bytes that they take.
    #[serde(default)]
    pub replaced: (usize, u64),
    /// As of the last review.
    #[serde(skip)]
    pub shape: Option<Arc<Shape>>,
    /// The models that the last review went by.
    #[serde(skip)]
    pub devices: Option<Arc<CostModels>>,
    /// What `--observe` would have built.
    #[serde(skip)]
    pub draft: Option<Arc<Blueprint>>,
    /// Files in the table's directories when they were last listed.
    #[serde(skip)]
    pub files: Option<usize>,
    /// Layouts swapped in since mounting.
    #[serde(skip)]
    pub builds: u64,
    /// The table's visits when it was last saved.
    #[serde(skip)]
    saved_visits: f64,
}

impl Course {
    /// Whether forgetting its table would undo a decision, or orphan layouts.
    pub fn is_committed(&self) -> bool {
        self.plan.is_some()
            || self.to_restore
            || self.replaced.0 > 0
            || self.standing == Standing::Dropped
    }

    /// About how much memory it holds.
    pub fn heap_bytes(&self) -> usize {
        let plans = [&self.plan, &self.previous].into_iter().flatten().map(|plan| &plan.blueprint);
        let rejected = self.rejected.iter().map(|rejected| &rejected.blueprint);
        let pieces = plans.chain(rejected).chain(self.draft.as_deref()).flat_map(|b| &b.pieces);
        let shape = self.shape.as_ref().map_or(0, |shape| size_of_val(&shape.columns[..]));
        shape + pieces.map(|piece| 64 + size_of_val(&piece.columns[..])).sum::<usize>()
    }
}

#[derive(Serialize, Deserialize)]
struct Saved {
    name: String,
    dir: String,
    learned: Learned,
    course: Course,
}

#[derive(Default)]
pub struct Ledger {
    courses: Mutex<HashMap<String, Course>>,
    /// Held from taking a table's state to writing it, so that an older one never lands last.
    saving: Mutex<()>,
}

/// How layouts and state files name a table.
pub fn table_id(table: &Table) -> u64 {
    XxHash3_64::oneshot(table.name().as_bytes())
}

fn key_of(table: &Table) -> String {
    format!("{PREFIX}{:016x}", table_id(table))
}

impl Ledger {
    /// Restores the tables that an earlier mount saved.
    pub fn load(server: &Server) -> io::Result<Self> {
        let ledger = Self::default();
        for Saved { name, dir, learned, course } in server.store.load_all(PREFIX)? {
            let course = Course { saved_visits: learned.cache.visits(), ..course };
            ledger.courses.lock().insert(name.clone(), course);
            server.workload.restore(name, dir, learned);
        }
        Ok(ledger)
    }

    /// The guard locks every table's course, so it must not be held for long.
    pub fn course(&self, table: &Table) -> MappedMutexGuard<'_, Course> {
        MutexGuard::map(self.courses.lock(), |courses| {
            courses.entry(table.name().into()).or_default()
        })
    }

    pub fn plan(&self, table: &Table) -> Option<Arc<Plan>> {
        self.course(table).plan.clone()
    }

    /// Like [`Self::try_save`], for callers that can only carry on.
    pub fn save(&self, server: &Server, table: &Table) {
        if let Err(error) = self.try_save(server, table) {
            warn!(table = ?table.name(), %error, "cannot save what was learned");
        }
    }

    pub fn try_save(&self, server: &Server, table: &Table) -> io::Result<()> {
        let _saving = self.saving.lock();
        if table.is_forgotten() {
            return Ok(());
        }
        let (mut learned, course) = (table.learned().clone(), self.course(table).clone());
        learned.cache.rebase(server.workload.now());
        let visits = learned.cache.visits();
        if learned.cache.patterns().is_empty() && course.plan.is_none() && !course.to_restore {
            server.store.forget(&key_of(table))?;
        } else {
            let (name, dir) = (table.name().into(), table.dir().into());
            server.store.save(&key_of(table), &Saved { name, dir, learned, course })?;
        }
        self.course(table).saved_visits = visits;
        Ok(())
    }

    /// Forgets all about a table, here and in the store.
    pub fn forget(&self, server: &Server, table: &Table) {
        let _saving = self.saving.lock();
        let course = self.courses.lock().remove(table.name()).unwrap_or_default();
        server.workload.forget(table, table.heap_bytes() + course.heap_bytes());
        if let Err(error) = server.store.forget(&key_of(table)) {
            warn!(table = ?table.name(), %error, "cannot delete a table's state");
        }
    }

    /// Saves the tables that have been read since they were last saved.
    pub fn save_visited(&self, server: &Server) {
        for table in server.workload.tables() {
            let visits = table.learned().cache.visits();
            if self.course(&table).saved_visits != visits {
                self.save(server, &table);
            }
        }
    }

    /// Saves every table, so that the next mount knows how old each pattern is.
    pub fn save_all(&self, server: &Server) {
        server.workload.tables().iter().for_each(|table| self.save(server, table));
    }
}

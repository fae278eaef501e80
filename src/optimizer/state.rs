//! A table's life, from learning to having layouts and back, as a pure state machine.
//!
//! [`step`] is the only way to change a [`TableState`]. It does no I/O, and returns what its caller
//! has to do.

use std::sync::Arc;
use std::time::SystemTime;

use colfs_plan::{Blueprint, CostModels, Costs, Placement};
use colfs_workload::ColumnId;
use serde::{Deserialize, Serialize};

use super::policy::{self, Wait};
use crate::store::PlanId;

/// A column order that was adopted for a table. Each of its files gets a layout built to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub id: PlanId,
    pub blueprint: Blueprint,
    /// The budget that it was made for, as a share of each file.
    pub share: f64,
    /// The modelled cost of a visit, without a layout and with one.
    pub predicted: Costs,
    /// The modelled cost of a visit under the plan before it.
    pub previous_ms: f64,
    pub made: SystemTime,
    /// Asked for with `optimize`, so every file that is read gets it whether or not that repays.
    pub requested: bool,
    /// Asked for with `--force`, so it stays whatever it measures.
    pub forced: bool,
    /// Where the mount that made it puts layouts.
    #[serde(default, rename = "in_place")]
    pub placement: Placement,
    #[serde(flatten)]
    pub extras: Extras,
}

/// What layouts hold for the sake of the table's kind of reader, beside the columns that it wants.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Extras {
    /// How many bytes are copied of a large chunk that follows a copied one.
    #[serde(skip_serializing_if = "is_zero")]
    pub overrun: u64,
    /// The columns whose checksums are copied from the sidecar, if that is copied from at all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checksummed: Option<Vec<ColumnId>>,
    /// Whether it was made for files that share a layout, as a group.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_grouped: bool,
}

fn is_zero(bytes: &u64) -> bool {
    *bytes == 0
}

impl Plan {
    /// The same plan for a table that has these `ids` for the columns.
    fn translated(&self, ids: &[ColumnId]) -> Self {
        let mut plan = self.clone();
        let pieces = plan
            .blueprint
            .pieces
            .iter_mut()
            .flat_map(|piece| [&mut piece.columns, &mut piece.leads_to]);
        pieces.chain(&mut plan.extras.checksummed).flatten().for_each(|id| *id = ids[*id as usize]);
        plan
    }
}

/// A plan that measured slower than its source. It is kept so that it is not tried again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Rejected {
    pub blueprint: Blueprint,
    /// The cost models that it was planned with. If they change, it may be tried again.
    #[serde(rename = "devices")]
    pub models: CostModels,
}

/// The result of timing a table's latest plan on the device.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Trial {
    /// The times for the current plan, or for the rejected one if there is no other.
    pub measured: Option<Costs>,
    pub rejected: Option<Arc<Rejected>>,
}

/// Where a table is between learning and having layouts. Saved across mounts.
#[derive(Clone, Debug)]
pub(crate) enum TableState {
    /// It is to have no layouts.
    Unplanned {
        wait: Wait,
        /// Some of its files may still be reordered in place, and are to be put back.
        is_restoring: bool,
        trial: Trial,
    },
    /// Its files are to have layouts built to `plan`.
    Planned {
        plan: Arc<Plan>,
        /// What to go back to if `plan` measures badly.
        previous: Option<Arc<Plan>>,
        phase: Phase,
        trial: Trial,
    },
}

/// How far a table's files have come. `status` shows it as the table's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    Settling,
    Building,
    Optimized,
    Incomplete,
    /// It is on a network filesystem, so it has the column cache and no plan.
    Cached,
    #[serde(untagged)]
    Waiting(Wait),
}

/// Something that happened to a table.
#[derive(Debug)]
pub(crate) enum Event {
    /// A review chose a new plan.
    Adopted(Arc<Plan>),
    /// A review could not or may not build. Any plan stays.
    Waits(Wait),
    /// A review found no plan worth having, so any plan ends. Carries the mount's placement.
    Refused(Wait, Placement),
    /// The table went cold or was dropped, so all its layouts go. Carries the mount's placement.
    Abandoned(Wait, Placement),
    /// The first layout of its plan was timed, on a device with these models.
    Measured(Costs, CostModels),
    /// A listing showed how far its files have come.
    Progressed(Phase),
    /// Its reordered files were restored: all of them, if `is_complete`.
    Restored { is_complete: bool },
}

/// What has to be done after a step, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    /// Write the table's state to the store.
    Save,
    /// Delete all its layouts from the store.
    DeleteLayouts,
    /// Do not use the layout that was just measured.
    DiscardBuild,
}

/// The state after an event, and what to do about it.
pub(super) fn step(state: TableState, event: Event) -> (TableState, &'static [Action]) {
    use Action::{DeleteLayouts, DiscardBuild, Save};
    use TableState::{Planned, Unplanned};

    let end_plan = |wait, placement, trial| Unplanned {
        wait,
        is_restoring: placement == Placement::InPlace,
        trial,
    };
    match (state, event) {
        (state, Event::Adopted(plan)) => {
            let previous = state.plan().cloned();
            (Planned { plan, previous, phase: Phase::Building, trial: Trial::default() }, &[Save])
        }
        (Planned { trial, .. } | Unplanned { trial, .. }, Event::Abandoned(wait, placement))
        | (Planned { trial, .. }, Event::Refused(wait, placement)) => {
            (end_plan(wait, placement, trial), &[Save, DeleteLayouts])
        }
        (Unplanned { is_restoring, trial, .. }, Event::Waits(wait) | Event::Refused(wait, _)) => {
            (Unplanned { wait, is_restoring, trial }, &[])
        }
        (Planned { plan, previous, trial, .. }, Event::Waits(wait)) => {
            (Planned { plan, previous, phase: Phase::Waiting(wait), trial }, &[])
        }
        (Planned { plan, previous, trial, .. }, Event::Progressed(phase)) => {
            (Planned { plan, previous, phase, trial }, &[])
        }
        (Planned { plan, previous, phase, trial }, Event::Measured(costs, models)) => {
            let measured = Some(costs);
            if plan.forced || !policy::is_slower(&costs) {
                let trial = Trial { measured, ..trial };
                return (Planned { plan, previous, phase, trial }, &[Save]);
            }
            let rejected = Some(Arc::new(Rejected { blueprint: plan.blueprint.clone(), models }));
            let state = match previous {
                Some(plan) => Planned {
                    plan,
                    previous: None,
                    phase,
                    trial: Trial { measured: None, rejected },
                },
                None => end_plan(Wait::Rejected, plan.placement, Trial { measured, rejected }),
            };
            (state, &[Save, DiscardBuild])
        }
        (Unplanned { wait, trial, .. }, Event::Restored { is_complete }) => {
            (Unplanned { wait, is_restoring: !is_complete, trial }, &[Save])
        }
        // Ignore late events: work on a plan that has ended, or a restore overtaken by a new plan.
        (state @ Unplanned { .. }, Event::Measured(..) | Event::Progressed(_))
        | (state @ Planned { .. }, Event::Restored { .. }) => (state, &[]),
    }
}

impl Default for TableState {
    fn default() -> Self {
        Self::Unplanned { wait: Wait::Learning, is_restoring: false, trial: Trial::default() }
    }
}

impl TableState {
    /// The plan that its files are to have.
    pub(crate) fn plan(&self) -> Option<&Arc<Plan>> {
        if let Self::Planned { plan, .. } = self { Some(plan) } else { None }
    }

    /// The same state for a table that has these `ids` for the columns. A rejected plan is forgotten.
    pub(super) fn translated(&self, ids: &[ColumnId]) -> Self {
        let trial = Trial { measured: self.trial().measured, rejected: None };
        match *self {
            Self::Unplanned { wait, is_restoring, .. } => {
                Self::Unplanned { wait, is_restoring, trial }
            }
            Self::Planned { ref plan, phase, .. } => {
                Self::Planned { plan: plan.translated(ids).into(), previous: None, phase, trial }
            }
        }
    }

    /// What `status` shows for it.
    pub(crate) fn phase(&self) -> Phase {
        match *self {
            Self::Unplanned { wait, .. } => Phase::Waiting(wait),
            Self::Planned { phase, .. } => phase,
        }
    }

    /// The result of timing its latest plan.
    pub(crate) fn trial(&self) -> &Trial {
        let (Self::Unplanned { trial, .. } | Self::Planned { trial, .. }) = self;
        trial
    }

    /// The times of the replay, while they explain its state. They go when its layouts do.
    pub(crate) fn replayed(&self) -> Option<Costs> {
        let is_current = self.plan().is_some() || self.phase() == Phase::Waiting(Wait::Rejected);
        self.trial().measured.filter(|_| is_current)
    }

    /// Whether it has files that are to be put back in their original order.
    pub(super) fn is_restoring(&self) -> bool {
        matches!(self, Self::Unplanned { is_restoring: true, .. })
    }
}

impl Phase {
    /// Its name in JSON and in metrics.
    pub(crate) fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().into()
    }

    /// What it means, for `status`.
    pub(crate) fn detail(self) -> &'static str {
        match self {
            Self::Waiting(Wait::Learning) => "waiting for more reads",
            Self::Waiting(Wait::NoModel) => "waiting for a seek model",
            Self::Waiting(Wait::NoGain) => "too little to gain on this device within the budget",
            Self::Waiting(Wait::NotRepaid) => "waiting until reads would repay a build",
            Self::Waiting(Wait::Observed) => "planned only, because of --observe",
            Self::Settling => "waiting for files to settle",
            Self::Building => "building layouts",
            Self::Optimized => "optimized",
            Self::Cached => "on a network; the columns that are read are cached",
            Self::Incomplete => "some files are left alone",
            Self::Waiting(Wait::Rejected) => {
                "its layout measured slower than the source, and was dropped"
            }
            Self::Waiting(Wait::Cold) => "not read for a lifetime; its space was given back",
            Self::Waiting(Wait::Excluded) => "excluded, and served unchanged",
            Self::Waiting(Wait::NoFiles) => "none of its files that are read can be found",
            Self::Waiting(Wait::Dropped) => {
                "its layouts were dropped; `colfs optimize` builds them again"
            }
        }
    }
}

#[cfg(test)]
mod tests;

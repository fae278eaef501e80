//! Plans 10,000 columns for 5,000 patterns, and compares the algorithms within the one run.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use colfs_maintenance::{self as maintenance, Synthetic};
use colfs_plan::{Algorithm, Curve, Effort, Options, Problem, SeekModel, solve};

const PATTERNS: usize = 5000;

fn main() -> ExitCode {
    let synthetic = Synthetic {
        columns: 10_000,
        chunk_bytes: 4e3,
        spread: 2.0,
        patterns: PATTERNS,
        columns_per_pattern: 5..=100,
        queries: 0,
        seed: 1,
    };
    let sizes = maintenance::schema(&synthetic).iter().map(|column| column.bytes).collect();
    let zipf = (1..).map(|rank| PATTERNS as f64 / f64::from(rank));
    let problem =
        Problem::new(sizes, maintenance::patterns(&synthetic).iter().map(|p| p.to_vec()).zip(zipf));
    assert_eq!(problem.patterns.len(), PATTERNS);

    let model = SeekModel::rainbow(Curve::Power);
    let run = |algorithm| {
        let effort = Effort::Time(Duration::from_secs(25));
        let started = Instant::now();
        let solution = solve(
            &problem,
            &model,
            &Options { algorithm, effort, seed: 1, budget: 0.0, start: Vec::new() },
        );
        let (cost, name) = (problem.cost(&solution, &model), format!("{algorithm:?}"));
        println!("{name:<10} cost {cost:>10.0} in {:>5.1} s", started.elapsed().as_secs_f64());
        cost
    };
    let baselines = [Algorithm::Schema, Algorithm::Frequency, Algorithm::Autopart].map(run);
    let ratio = run(Algorithm::Scoa) / baselines.into_iter().fold(f64::INFINITY, f64::min);
    println!("SCOA costs {ratio:.2} of the best baseline");
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status
        .lines()
        .filter_map(|line| line.strip_prefix("VmHWM:"))
        .for_each(|peak| println!("peak memory {}", peak.trim()));
    if ratio < 1.0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

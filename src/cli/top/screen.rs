//! `top` on a terminal.

use std::fs::File;
use std::io::{BufReader, Read};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use ratatui::layout::Constraint::{Fill, Length, Max};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Text};
use ratatui::widgets::{Block, Borders, Paragraph, Row, Table};
use ratatui::{DefaultTerminal, Frame};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::{Rates, per_second, percent, seconds_between};
use crate::cli::output::{self, bar, bytes, describe_balance};
use crate::cli::status::describe_store;
use crate::daemon::{CallerStatus, DeviceStatus, Overview, Status, printable};

/// The longest that a key, a signal or a resize goes unnoticed.
const POLL: Duration = Duration::from_millis(100);
const CONTROL_C: u8 = 3;

/// Shows what `fetch` returns, refreshed every `interval`, until `q`, Ctrl-C or a signal.
pub(super) fn watch(interval: Duration, fetch: impl Fn() -> Result<Overview>) -> Result<()> {
    let first = fetch()?;
    let stop = Arc::<AtomicBool>::default();
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(&stop))?;
    }
    // Read keys directly, because crossterm's reader spins for ever once the terminal is gone.
    let (keys, quit) = (BufReader::new(File::open("/dev/tty")?), Arc::clone(&stop));
    thread::spawn(move || {
        keys.bytes().find(|key| matches!(key, Ok(b'q' | CONTROL_C) | Err(_)));
        quit.store(true, Relaxed);
    });
    let result = refresh(&mut ratatui::try_init()?, first, interval, &stop, fetch);
    result.and(ratatui::try_restore().map_err(Into::into))
}

fn refresh(
    terminal: &mut DefaultTerminal,
    mut before: Overview,
    interval: Duration,
    stop: &AtomicBool,
    fetch: impl Fn() -> Result<Overview>,
) -> Result<()> {
    let (mut now, mut fetched) = (fetch()?, Instant::now());
    while !stop.load(Relaxed) {
        terminal.draw(|frame| draw(frame, &before.status, &now))?;
        thread::sleep(POLL.min(interval));
        if fetched.elapsed() >= interval {
            (before, now, fetched) = (now, fetch()?, Instant::now());
        }
    }
    Ok(())
}

fn draw(frame: &mut Frame, before: &Status, now: &Overview) {
    let status = &now.status;
    let rows = now.tables.len().min(8) as u16 + 2;
    let [head, rates, tables, rest] =
        Layout::vertical([Length(3), Length(3), Max(rows), Fill(1)]).areas(frame.area());
    let [seeks, hot] = Layout::horizontal([Length(44), Fill(1)]).spacing(2).areas(rest);
    let callers = Length(status.callers.len().min(5) as u16 + 1);
    let [seeks, users] = Layout::vertical([Fill(1), callers]).areas(seeks);
    let [columns, patterns] = Layout::vertical([Fill(1), Fill(1)]).areas(hot);

    let activity = match &status.building {
        _ if status.paused => "Paused".into(),
        Some(building) => format!("Building {}, {} more queued", building.path, building.queued),
        None => "No build under way".into(),
    };
    let note = if status.estimated { "; reads and hits are estimates" } else { "" };
    let title = format!("colfs on {} (q quits){note}", printable(&status.source));
    let stored = describe_store(status, " in");
    let saved = format!("Saved {}", describe_balance(&status.device_time));
    let lines: [Line; 3] =
        [title.bold().into(), saved.into(), format!("{stored}. {}", printable(&activity)).into()];
    frame.render_widget(Text::from_iter(lines), head);

    let [headings, figures] = Rates::between(before, status).lines();
    let lines = vec![headings.bold().into(), figures.into()];
    section(frame, rates, &format!("Reads, and device {}", status.devices[0].name()), lines);
    frame.render_widget(table_rows(before, now).block(titled("Tables")), tables);
    let height = usize::from(seeks.height).saturating_sub(1);
    section(frame, seeks, "Seeks timed from real reads", seek_lines(&status.devices[0], height));

    let callers = status.callers.iter().map(|CallerStatus { user, caller }| {
        (caller.usage.seeks as f64, format!("{user}: {}", caller.program))
    });
    section(frame, users, "Seeks by user and program", ranked(callers));
    let hot_columns = now.tables.iter().flat_map(|view| {
        view.hot_columns.iter().map(move |(name, heat)| (*heat, format!("{}: {name}", view.table)))
    });
    let hot_patterns = now.tables.iter().flat_map(|view| {
        view.patterns
            .iter()
            .map(move |p| (p.heat, format!("{}: {}", view.table, p.columns.join(", "))))
    });
    section(frame, columns, "Hottest columns, by visits", ranked(hot_columns));
    section(frame, patterns, "Hottest patterns", ranked(hot_patterns));
}

fn titled(title: &str) -> Block<'static> {
    Block::new().borders(Borders::TOP).title(format!("{title} ").cyan())
}

fn section(frame: &mut Frame, area: Rect, title: &str, lines: Vec<Line>) {
    frame.render_widget(Paragraph::new(lines).block(titled(title)), area);
}

fn ranked(items: impl Iterator<Item = (f64, String)>) -> Vec<Line<'static>> {
    let mut items: Vec<_> = items.collect();
    items.sort_by(|a, b| b.0.total_cmp(&a.0));
    items.iter().map(|(heat, text)| format!("{heat:>7.0}  {}", printable(text)).into()).collect()
}

fn table_rows(before: &Status, now: &Overview) -> Table<'static> {
    let seconds = seconds_between(before, &now.status);
    let gain = |gain: Option<f64>| gain.map_or("-".into(), |gain| format!("{gain:.1}x"));
    let rows = now.tables.iter().filter_map(|view| {
        let table = now.status.tables.iter().find(|table| table.table == view.table)?;
        let earlier = before.tables.iter().find(|table| table.table == view.table);
        let earlier = earlier.map(|table| table.counters).unwrap_or_default();
        let rates = per_second(&table.counters, &earlier, seconds);
        Some(Row::new([
            printable(&table.table),
            output::seconds(table.device_time.day.saved),
            gain(table.device_time.minute.gain),
            table.state.name(),
            format!("{:.0}", rates.reads),
            percent(rates.cache_hits, rates.reads),
            format!("{:.0}", rates.seeks),
            format!("{:.1}", rates.device_bytes / 1e6),
            table.files_optimized.to_string(),
        ]))
    });
    let headings = [
        "table",
        "saved/day",
        "gain/min",
        "state     ",
        "reads/s",
        "hit%",
        "seeks/s",
        "dev_MB/s",
        "layouts",
    ];
    let widths = headings[1..].iter().map(|heading| Length(heading.len() as u16));
    Table::new(rows, [Fill(1)].into_iter().chain(widths)).header(Row::new(headings).bold())
}

/// Bars of seek time by distance, for as many of the most sampled distances as fit in `height`
/// lines.
fn seek_lines(DeviceStatus { live, .. }: &DeviceStatus, height: usize) -> Vec<Line<'static>> {
    let mut forward = live.forward.clone();
    forward.sort_by_key(|seek| std::cmp::Reverse(seek.samples));
    forward.truncate(height.saturating_sub(2));
    forward.sort_by_key(|seek| seek.distance);
    let backward = live.backward.map(|seek| ("backward".into(), seek));
    let seeks: Vec<_> =
        forward.iter().map(|&seek| (bytes(seek.distance), seek)).chain(backward).collect();

    let longest = seeks.iter().map(|(_, seek)| seek.ms).fold(0.0, f64::max);
    let mut lines = Vec::from_iter(seeks.iter().map(|(name, seek)| {
        let figures = format!("{name:>10} {:>6.2} ms {:>6} ", seek.ms, seek.samples);
        Line::from(vec![figures.into(), bar(seek.ms, longest, 16).yellow()])
    }));
    lines.extend(live.bytes_per_second.map(|rate| {
        format!("{:>10} {:>4.0} MB/s {:>6}", "bandwidth", rate / 1e6, live.transfers).into()
    }));
    if lines.is_empty() { vec!["None yet. Cache hits are not seeks.".into()] } else { lines }
}

//! Answers requests as slowly as a device would. The hard disk has 4 TB, 7200 rpm, one arm and a
//! queue of 32 commands.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};
use fuser::{ReplyData, ReplyWrite};
use parking_lot::Mutex;

use super::Device;
use super::service::Service;
use crate::meter::MeterReading;

/// The sequential transfer rate.
const BYTES_PER_SECOND: f64 = 180e6;
/// The mean rotational delay in seconds: half a turn at 7200 rpm.
const HALF_TURN: f64 = 4.17e-3;
/// The seconds that the head takes to settle after any seek.
const SETTLE: f64 = 0.8e-3;
/// The seconds that the arm takes to cross the whole disk.
const FULL_STROKE: f64 = 15e-3;
/// The disk size in bytes that seek distances are measured against, whatever the image's size.
const CAPACITY: f64 = 4e12;
/// How many of the oldest commands the drive chooses the nearest from.
const QUEUE_DEPTH: usize = 32;
/// A command that has waited this long goes next, however far away it is.
const STARVED: Duration = Duration::from_millis(500);

/// A read of so many bytes or a write of these bytes, with the FUSE reply to send when it is done.
pub(super) enum Transfer {
    Read(u32, ReplyData),
    Write(Vec<u8>, ReplyWrite),
}

/// Where the bytes of a request really are, and where the drive takes them to be.
pub(super) struct Place {
    pub file: Arc<File>,
    pub offset: u64,
    pub on_disk: u64,
}

/// A request waiting in the drive's queue.
struct Command {
    place: Place,
    transfer: Transfer,
    arrived: Instant,
}

impl Command {
    fn length(&self) -> u64 {
        match &self.transfer {
            Transfer::Read(length, _) => (*length).into(),
            Transfer::Write(data, _) => data.len() as u64,
        }
    }

    /// Adds it to the `counters`, as having kept the device busy for so many `seconds`.
    fn count(&self, seconds: f64, counters: &Mutex<MeterReading>) {
        let mut counters = counters.lock();
        counters.busy_s += seconds;
        if matches!(self.transfer, Transfer::Read(..)) {
            counters.reads += 1.0;
            counters.read_bytes += self.length() as f64;
        }
    }

    /// Does the transfer, and replies once it is `due`.
    fn finish(self, buffer: &mut Vec<u8>, due: Instant) {
        let Place { file, offset, .. } = self.place;
        let wait = || std::thread::sleep(due.saturating_duration_since(Instant::now()));
        match self.transfer {
            Transfer::Read(length, reply) => {
                buffer.resize(length as usize, 0);
                match file.read_exact_at(buffer, offset).inspect(|()| wait()) {
                    Ok(()) => reply.data(buffer),
                    Err(error) => reply.error(error.into()),
                }
            }
            Transfer::Write(data, reply) => {
                match file.write_all_at(&data, offset).inspect(|()| wait()) {
                    Ok(()) => reply.written(data.len() as u32),
                    Err(error) => reply.error(error.into()),
                }
            }
        }
    }
}

/// A handle to the thread that serves requests from files, as slowly as a device would.
#[derive(Clone)]
pub(super) struct Drive {
    commands: Sender<Command>,
    /// The drive's totals. Busy time is modelled, and counts even while delays are off.
    pub counters: Arc<Mutex<MeterReading>>,
    /// Whether requests really wait for their modelled time.
    pub delays: Arc<AtomicBool>,
}

impl Drive {
    /// Starts the drive's thread, with delays on.
    pub(super) fn start(device: Device) -> Self {
        let (commands, inbox) = unbounded();
        let drive = Self { commands, counters: Arc::default(), delays: Arc::new(true.into()) };
        let (counters, delays) = (drive.counters.clone(), drive.delays.clone());
        std::thread::spawn(move || {
            let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(1));
            match device {
                Device::Disk => with_one_arm(&inbox, &counters, &delays),
                Device::Cloud => side_by_side(Service::cloud_volume(), &inbox, &counters, &delays),
                Device::Remote => side_by_side(Service::object_store(), &inbox, &counters, &delays),
            }
        });
        drive
    }

    /// Queues a request. The drive's thread sends the reply.
    pub(super) fn submit(&self, place: Place, transfer: Transfer) {
        let _ = self.commands.send(Command { place, transfer, arrived: Instant::now() });
    }
}

/// The seconds to get from `head` to `offset`: a seek, or for a short gap ahead, the time that it
/// takes to pass under the head.
fn approach(head: u64, offset: u64) -> f64 {
    let distance = head.abs_diff(offset) as f64;
    let seek = SETTLE + FULL_STROKE * (distance / CAPACITY).sqrt() + HALF_TURN;
    if offset >= head { seek.min(distance / BYTES_PER_SECOND) } else { seek }
}

fn with_one_arm(inbox: &Receiver<Command>, counters: &Mutex<MeterReading>, delays: &AtomicBool) {
    let (mut queue, mut buffer) = (VecDeque::new(), Vec::new());
    let (mut head, mut idle_from) = (0, Instant::now());
    loop {
        if queue.is_empty() {
            let Ok(command) = inbox.recv() else { return };
            queue.push_back(command);
        }
        queue.extend(inbox.try_iter());
        let eligible =
            if queue[0].arrived.elapsed() > STARVED { 1 } else { QUEUE_DEPTH.min(queue.len()) };
        let seconds_to = |index: &usize| approach(head, queue[*index].place.on_disk);
        let nearest = (0..eligible).min_by(|a, b| seconds_to(a).total_cmp(&seconds_to(b)));
        let Some(command) = nearest.and_then(|index| queue.remove(index)) else { return };

        let (on_disk, length) = (command.place.on_disk, command.length());
        let seconds = approach(head, on_disk) + length as f64 / BYTES_PER_SECOND;
        head = on_disk + length;
        command.count(seconds, counters);
        let mut due = command.arrived;
        if delays.load(Relaxed) {
            // Deadlines follow on from each other, so late wake-ups do not add up.
            idle_from = idle_from.max(command.arrived) + Duration::from_secs_f64(seconds);
            due = idle_from;
        }
        command.finish(&mut buffer, due);
    }
}

/// A `service` counts as busy while any request is under way.
fn side_by_side(
    mut service: Service,
    inbox: &Receiver<Command>,
    counters: &Mutex<MeterReading>,
    delays: &AtomicBool,
) {
    let (mut under_way, mut buffer) = (BTreeMap::<(Instant, u64), Command>::new(), Vec::new());
    let mut idle_from = Instant::now();
    for number in 0.. {
        let received = match under_way.first_key_value() {
            Some((&(due, _), _)) => inbox.recv_deadline(due),
            None => inbox.recv().map_err(Into::into),
        };
        match received {
            Ok(command) => {
                let due = match delays.load(Relaxed) {
                    true => service.answer(command.arrived, command.length()),
                    false => command.arrived,
                };
                let busy = due.saturating_duration_since(idle_from.max(command.arrived));
                idle_from = idle_from.max(due);
                command.count(busy.as_secs_f64(), counters);
                under_way.insert((due, number), command);
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        while let Some(first) = under_way.first_entry().filter(|it| it.key().0 <= Instant::now()) {
            let ((due, _), command) = first.remove_entry();
            command.finish(&mut buffer, due);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_gap_passes_under_the_head_and_anything_else_is_a_seek() {
        let ms = |head, offset| (approach(head, offset) * 1e5).round() / 100.0;
        assert_eq!(
            [ms(9, 9), ms(0, 180_000), ms(4096, 0), ms(0, 40_000_000_000)],
            [0.0, 1.0, 4.97, 6.47]
        );
    }
}

//! A filesystem on an emulated hard disk, cloud volume or object store.
//!
//! A FUSE file delays each request as a disk would, a loop device makes it a block device, and ext4
//! goes on that. Without root there is no loop device, and a FUSE directory delays the reads of its
//! files instead. Either way `DIR/fs` is the filesystem. `DIR/dev/stats` reads as the disk's
//! counters, and writing 0 or 1 to it turns the delays off or on.

mod directory;
mod drive;
mod files;
mod service;

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use colfs_plan::{NetworkModel, SeekModel};
use colfs_system::cause;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use self::directory::SlowDirectory;
use self::drive::Drive;
use self::files::DriveFiles;

/// How long the kernel may keep names and attributes, which nothing changes behind its back.
const FOREVER: Duration = Duration::from_secs(1 << 30);

/// What is emulated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Device {
    /// A 7200 rpm hard disk
    Disk,
    /// A cloud volume: 1 ms, and up to 3,000 requests and 125 MB a second
    Cloud,
    /// An object store: 30 ms to the first byte, and 85 MB a second for each request
    Remote,
}

impl Device {
    /// Its name on the command line, and in a sentence.
    pub(crate) fn names(self) -> [&'static str; 2] {
        match self {
            Self::Disk => ["disk", "an emulated hard disk"],
            Self::Cloud => ["cloud", "an emulated cloud volume"],
            Self::Remote => ["remote", "an emulated object store"],
        }
    }

    /// What it charges a reader who makes one request at a time.
    pub(crate) fn model(self) -> SeekModel {
        let object_store = SeekModel::of_network(NetworkModel::OBJECT_STORE);
        match self {
            Self::Disk => SeekModel::hdd(),
            Self::Cloud => SeekModel {
                request_ms: 1.0,
                bytes_per_second: 125e6,
                parallelism: 3.0,
                network: None,
                ..object_store
            },
            Self::Remote => object_store,
        }
    }
}

/// Like [`serve_disk`], without root. The files are kept in `DIR/files`, which may already have some.
pub fn serve_slow_directory(dir: &Path, device: Device, ready: impl FnOnce()) -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    let [device_dir, filesystem, files] = ["dev", "fs", "files"].map(|name| dir.join(name));
    [&device_dir, &filesystem, &files].into_iter().try_for_each(fs::create_dir_all)?;
    let (drive, config) = (Drive::start(device), fuser::Config::default());
    let cannot_mount = |error| {
        anyhow!("cannot mount the emulated disk: {}; it needs /dev/fuse and fuse3", cause(error))
    };
    let counters = DriveFiles::new(drive.clone(), tempfile::tempfile_in(dir)?)?;
    let _counters = fuser::spawn_mount(counters, &device_dir, &config).map_err(cannot_mount)?;
    let directory = SlowDirectory::new(drive, &files)?;
    let _directory = fuser::spawn_mount(directory, &filesystem, &config).map_err(cannot_mount)?;
    ready();
    signals.forever().next();
    Ok(())
}

/// Sets the disk up in `dir`, calls `ready`, and takes it down again at a signal.
pub fn serve_disk(dir: &Path, device: Device, bytes: u64, ready: impl FnOnce()) -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "an emulated disk needs a loop device; run as root"
    );
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    let (device_dir, filesystem, image_path) = (dir.join("dev"), dir.join("fs"), dir.join("image"));
    fs::create_dir_all(&device_dir).and_then(|()| fs::create_dir_all(&filesystem))?;
    let image = File::create_new(&image_path).context("cannot create the disk's image")?;
    let formatted = image.set_len(bytes).map_err(Into::into).and_then(|()| {
        // Lazy initialisation would keep the disk busy long after it is mounted.
        let options = "lazy_itable_init=0,lazy_journal_init=0";
        tool(Command::new("mkfs.ext4").args(["-q", "-b", "4096", "-E", options]).arg(&image_path))
    });
    fs::remove_file(&image_path)?;
    formatted?;

    let files = DriveFiles::new(Drive::start(device), image)?;
    let _session = fuser::spawn_mount(files, &device_dir, &fuser::Config::default())?;
    let arguments = ["--find", "--show", "--direct-io=on"];
    let device = tool(Command::new("losetup").args(arguments).arg(device_dir.join("disk")))?;
    let queue = Path::new("/sys/block").join(device.trim_start_matches("/dev/")).join("queue");
    // What a kernel gives a SATA disk.
    let _ = fs::write(queue.join("read_ahead_kb"), "128");
    let _ = fs::write(queue.join("scheduler"), "mq-deadline");
    let mounted = tool(Command::new("mount").args(["-o", "noatime", &device]).arg(&filesystem));
    // A device that is in use is detached when its last user goes.
    tool(Command::new("losetup").args(["--detach", &device])).and(mounted)?;

    ready();
    signals.forever().next();
    fs::write(device_dir.join("stats"), "0")?;
    tool(Command::new("umount").arg("--lazy").arg(&filesystem)).map(drop)
}

fn tool(command: &mut Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    let output = command
        .output()
        .map_err(|error| anyhow!("cannot run {name}: {}; install it", cause(error)))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{name} failed: {}",
        complaint.lines().next().unwrap_or_default()
    );
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

//! `colfs mount`: turns its flags into a daemon's settings, and starts the daemon.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use colfs_plan::{Algorithm, Budget, Effort, Strategy};
use colfs_workload::Adaptation;
use fuser::MountOption;
use globset::Glob;

use super::{at_least, duration, non_negative, positive_duration};
use crate::daemon::{self, DataNodeSettings, Settings};
use crate::fs::Modes;
use crate::memory::{self, MemoryLimits};
use crate::optimizer;
use crate::source::Filter;
use crate::source::hdfs::NameNodeUrl;

/// The processor time that a mount gives one plan.
const PLANNING_TIME: Duration = Duration::from_secs(2);

/// Mount SRC at MNT, learn from its readers, and optimise in the background
///
/// In fstab and with `mount -t colfs`, each flag is an option: budget=10%,allow_other,nofail.
#[derive(clap::Args)]
pub(super) struct Args {
    /// The data directory
    src: PathBuf,
    /// Where to mount it. This may be SRC itself
    mnt: PathBuf,
    /// Go into the background once mounted, and come back after a crash
    #[arg(long)]
    daemon: bool,
    /// Settings for the mount and its tables, in TOML. `colfs reload` reads them again
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where layouts and state are kept. Give a local one if SRC is on a network [default: SRC/.colfs]
    #[arg(long, value_name = "DIR")]
    store: Option<PathBuf>,
    /// Extra space: a share of each table, or a total size [default: 20%; with --in-place, 5%]
    #[arg(long, allow_hyphen_values = true)]
    budget: Option<Budget>,
    /// The most memory that the daemon holds. Past it, colfs forgets the coldest tables
    #[arg(long, default_value = "512MiB", value_parser = at_least::<{ memory::MIN_BYTES }>, value_name = "SIZE")]
    memory: u64,
    /// Replace Parquet files with their reordered form, and keep no second copy
    ///
    /// Only for directories that are used through the mount alone, as when MNT is SRC. Beneath the
    /// mount a file's size and offsets change, so a reader there that is under way or has cached a
    /// footer can get wrong rows, and a writer that patches a file damages it. `colfs restore`
    /// undoes it.
    #[arg(long)]
    in_place: bool,
    /// How long a file must be unchanged before it gets a layout
    #[arg(long, default_value = "60s", value_parser = duration, value_name = "TIME")]
    settle: Duration,
    /// Log to this file [default: standard error; with --daemon, the journal or the store]
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// Learn and predict, but build nothing
    #[arg(long)]
    observe: bool,
    /// Use this model and do not probe: power, linear, hdd, or a file from `probe --out`
    #[arg(long, value_name = "MODEL")]
    seek_model: Option<String>,
    /// Forget a pattern that goes unused this long
    #[arg(long, default_value = "7d", value_parser = positive_duration, value_name = "TIME")]
    lifetime: Duration,
    /// Plan again when this share of a table's patterns has come or gone
    #[arg(long, default_value = "0.2", value_parser = non_negative, value_name = "SHARE")]
    threshold: f64,
    /// Optimise only the files or directories that match. May be repeated
    #[arg(long, value_parser = Filter::glob, value_name = "GLOB")]
    include: Vec<Glob>,
    /// Leave alone the files or directories that match. May be repeated
    #[arg(long, value_parser = Filter::glob, value_name = "GLOB")]
    exclude: Vec<Glob>,
    /// The most that builds read and write in a second
    #[arg(long, value_parser = rate, value_name = "SIZE")]
    build_rate: Option<u64>,
    /// Serve Prometheus metrics and a page, to anyone who can connect. A port alone is on loopback
    #[arg(long, value_parser = address, value_name = "ADDR")]
    metrics: Option<SocketAddr>,
    /// Log every read and visit to this file, as JSON Lines
    #[arg(long, value_name = "FILE")]
    access_log: Option<PathBuf>,
    /// The most that it and its predecessor, FILE.1, hold together
    #[arg(long, default_value = "64MiB", value_parser = at_least::<{ 64 << 10 }>, requires = "access_log", value_name = "SIZE")]
    access_log_size: u64,
    /// Let other users in, as far as the files' modes and ACLs allow
    #[arg(long)]
    allow_other: bool,
    /// See every read, even those that the kernel's cache could answer. --access-log implies it
    ///
    /// Counters and patterns are then exact, and cached reads are slower.
    #[arg(long, conflicts_with_all = ["page_cache", "passthrough"])]
    every_read: bool,
    /// Read through the kernel's page cache, for shared mappings before Linux 6.6
    #[arg(long)]
    page_cache: bool,
    /// Let the kernel read files directly when they are cached or on a fast device. Needs root
    ///
    /// Such reads are as fast as the source's, but are not counted, logged or learned from. One
    /// such open in 32 still is. Needs Linux 6.9.
    #[arg(long, conflicts_with_all = ["in_place", "page_cache"])]
    passthrough: bool,
    /// SRC is one disk of an HDFS DataNode. Mount it on itself, before the DataNode starts
    #[arg(long, conflicts_with_all = ["in_place", "page_cache", "passthrough"])]
    datanode: bool,
    /// Ask this NameNode which file each block is part of. Repeat it for each standby
    #[arg(long, requires = "datanode", value_name = "URL")]
    namenode: Vec<NameNodeUrl>,
    /// A directory in HDFS whose tables are optimised. May be repeated
    #[arg(long, requires = "namenode", default_value = "/user/hive/warehouse", value_parser = hdfs_path, value_name = "DIR")]
    warehouse: Vec<String>,
    /// Mount options: ro, rw, [no]exec, [no]suid, [no]dev, [no]atime, sync, allow_other, context=
    #[allow(rustdoc::broken_intra_doc_links, reason = "the brackets are for --help")]
    #[arg(short = 'o', value_parser = options, value_name = "OPTIONS")]
    options: Vec<Options>,

    #[arg(long, hide = true, value_enum, default_value = "scoa")]
    algorithm: Algorithm,
    #[arg(long, hide = true, default_value_t = u32::MAX)]
    max_span: u32,
    #[arg(long, hide = true)]
    no_duplicates: bool,
    #[arg(long, hide = true)]
    rebuild_forever: bool,
    /// Print a line once mounted, and then let go of the standard streams.
    #[arg(long, hide = true)]
    announce: bool,
    /// Serve the mount whose descriptors these are.
    #[arg(long, hide = true, value_delimiter = ',', value_parser = descriptor)]
    inherited: Vec<(String, RawFd)>,
    /// Only say whether this program could take over a running mount.
    #[arg(long, hide = true)]
    check_handover: bool,
}

/// The meaning of one `-o` option.
#[derive(Clone, PartialEq)]
enum Flag {
    Kernel(MountOption),
    AllowOther,
    /// Accepted and ignored, because it always holds or the source's own mount decides it.
    Implied,
}

/// The flags of one `-o`.
#[derive(Clone)]
struct Options(Vec<Flag>);

fn options(text: &str) -> Result<Options, String> {
    let flag = |text| option(text).ok_or_else(|| format!("no such mount option: {text}"));
    split_options(text).map(flag).collect::<Result<_, _>>().map(Options)
}

/// Splits at commas, except between double quotes, which an SELinux context may need.
pub(super) fn split_options(text: &str) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    text.split(move |letter| {
        is_quoted ^= letter == '"';
        letter == ',' && !is_quoted
    })
}

fn option(text: &str) -> Option<Flag> {
    if matches!(
        text.split_once('='),
        Some(("context" | "fscontext" | "defcontext" | "rootcontext", _))
    ) {
        // Like mount(8), ignore these without SELinux, so that one fstab works with and without it.
        let has_selinux = std::path::Path::new("/sys/fs/selinux/enforce").exists();
        return Some(if has_selinux {
            Flag::Kernel(MountOption::CUSTOM(text.into()))
        } else {
            Flag::Implied
        });
    }
    Some(Flag::Kernel(match text {
        "ro" => MountOption::RO,
        "rw" => MountOption::RW,
        "exec" => MountOption::Exec,
        "noexec" => MountOption::NoExec,
        "suid" => MountOption::Suid,
        "nosuid" => MountOption::NoSuid,
        "dev" => MountOption::Dev,
        "nodev" => MountOption::NoDev,
        "atime" => MountOption::Atime,
        "noatime" => MountOption::NoAtime,
        "sync" => MountOption::Sync,
        "async" => MountOption::Async,
        "dirsync" => MountOption::DirSync,
        "allow_other" => return Some(Flag::AllowOther),
        "defaults"
        | "default_permissions"
        | "relatime"
        | "norelatime"
        | "diratime"
        | "nodiratime"
        | "strictatime"
        | "nostrictatime"
        | "lazytime"
        | "nolazytime"
        | "iversion"
        | "noiversion"
        | "silent"
        | "loud" => return Some(Flag::Implied),
        _ => return None,
    }))
}

fn rate(text: &str) -> Result<u64, &'static str> {
    let rate = text.trim_end_matches("/s").parse::<ByteSize>().map(|size| size.as_u64());
    rate.ok()
        .filter(|&bytes| bytes >= 100_000)
        .ok_or("give 100kB or more for a second, such as 20MB")
}

fn hdfs_path(text: &str) -> Result<String, &'static str> {
    let address = text.strip_prefix("hdfs://").map(|rest| &rest[rest.find('/').unwrap_or(0)..]);
    let path = Some(address.unwrap_or(text)).filter(|path| path.starts_with('/'));
    path.map(Into::into).ok_or("give a path in HDFS, such as /user/hive/warehouse")
}

fn descriptor(text: &str) -> Result<(String, RawFd), &'static str> {
    let named = text.split_once('=').and_then(|(name, fd)| Some((name.into(), fd.parse().ok()?)));
    named.ok_or("give NAME=NUMBER")
}

/// Parses the address of `--metrics`. A port alone means loopback.
fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let port = text.strip_prefix("localhost:").or(text.strip_prefix(':')).unwrap_or(text);
    let local = port.parse().map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    local
        .or_else(|_| text.parse())
        .or(Err("give a port, or an IP address and a port, as in 0.0.0.0:9567"))
}

impl Args {
    /// Mounts and serves until unmounted, or with `--daemon`, returns once a child has mounted.
    pub(super) fn run(self) -> Result<()> {
        if self.check_handover {
            return daemon::check_handover();
        }
        // A later process is given the model, since its file may be gone or under the mount.
        let model = self.seek_model.as_ref().filter(|_| self.inherited.is_empty()).map(|name| {
            super::input::seek_model(name).map_err(|why| {
                let message = format!("invalid value '{name}' for '--seek-model <MODEL>': {why}");
                clap::Error::raw(clap::error::ErrorKind::ValueValidation, message)
            })
        });
        let seek_model = model.transpose()?;
        if self.daemon && !self.announce {
            return detach(std::env::args_os().skip(2));
        }
        let options: Vec<Flag> = self.options.into_iter().flat_map(|options| options.0).collect();
        let kernel_option = |flag: &Flag| match flag {
            Flag::Kernel(option) => Some(option.clone()),
            Flag::AllowOther | Flag::Implied => None,
        };
        let optimizer = optimizer::Settings {
            budget: self.budget.unwrap_or(Budget::Share(if self.in_place { 0.05 } else { 0.2 })),
            settle: self.settle,
            observe: self.observe,
            placement: self.in_place.into(),
            rebuild_forever: self.rebuild_forever,
            probes: self.seek_model.is_none(),
            strategy: Strategy {
                algorithm: self.algorithm,
                effort: Effort::Time(PLANNING_TIME),
                max_span: self.max_span,
                duplicates: !self.no_duplicates,
            },
            build_rate: self.build_rate,
        };
        let shared = self.allow_other || options.contains(&Flag::AllowOther);
        let modes = Modes {
            shared,
            page_cache: self.page_cache,
            passthrough: self.passthrough,
            every_read: self.every_read || self.access_log.is_some() || self.datanode,
            datanode: self.datanode,
            covers_source: self.src == self.mnt,
        };
        let settings = Settings {
            source: self.src,
            mountpoint: self.mnt,
            store: self.store,
            memory: MemoryLimits::new(self.memory),
            optimizer,
            modes,
            seek_model,
            adaptation: Adaptation { lifetime: self.lifetime, threshold: self.threshold },
            options: options.iter().filter_map(kernel_option).collect(),
            filter: Filter::new(&self.include, &self.exclude)?,
            metrics: self.metrics,
            access_log: self.access_log,
            access_log_bytes: self.access_log_size,
            log: self.log,
            detached: self.announce,
            // A DataNode gives up a disk whose mount is dead, even for a moment.
            is_supervised: self.daemon || self.datanode,
            datanode: self.datanode.then_some(DataNodeSettings {
                namenodes: self.namenode,
                warehouses: self.warehouse,
            }),
            config: self.config,
        };
        let ready = |stderr: Option<File>| {
            if let Some(Err(error)) = stderr.map(announce) {
                tracing::warn!(%error, "cannot tell the command that started it");
            }
        };
        match self.inherited.is_empty() {
            true => daemon::run(settings, ready),
            false => daemon::take_over(settings, self.inherited, ready),
        }
    }
}

/// Runs `colfs mount` in a session of its own, and waits until it has mounted or failed.
pub(super) fn detach(arguments: impl IntoIterator<Item = OsString>) -> Result<()> {
    let mut command = Command::new(daemon::installed_program()?);
    command.arg0("colfs").args(["mount", "--announce"]).args(arguments);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    let mut child = command.spawn().context("cannot start the daemon")?;
    let read = |pipe: &mut dyn io::Read| io::read_to_string(pipe).unwrap_or_default();
    let complaint = child.stderr.as_mut().map(|pipe| read(pipe)).unwrap_or_default();
    if child.stdout.as_mut().is_some_and(|pipe| !read(pipe).is_empty()) {
        return Ok(());
    }
    match complaint.trim().trim_start_matches("colfs: ") {
        "" => bail!("the daemon ended with {}; run without --daemon to see why", child.wait()?),
        complaint => bail!("{complaint}"),
    }
}

fn announce(stderr: File) -> io::Result<()> {
    // The command that waits for this may have heard it from the daemon, and left.
    let _ = writeln!(io::stdout(), "mounted");
    let null = File::options().write(true).open("/dev/null")?;
    Ok(rustix::stdio::dup2_stdout(&null).and(rustix::stdio::dup2_stderr(&stderr))?)
}

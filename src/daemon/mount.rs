//! The life of a mount, from checking its arguments to letting go of the store.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use crossbeam_channel::{RecvTimeoutError, Sender, unbounded};
use fuser::{MountOption, Session, SessionACL};
use parking_lot::Mutex;
use rustix::fs::CWD;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::{error, info, warn};

use super::control::Socket;
use super::journal::Journal;
use super::ledger::Ledger;
use super::optimizer::{self, Orders};
use super::preflight::{check_fuse, check_paths, listen};
use super::{Settings, calibrate, cause, logging, mounts, survives, web};
use crate::device::Devices;
use crate::fs::{Adapter, Crew, Filesystem, Modes};
use crate::serve::Server;
use crate::serve::access::AccessLog;
use crate::source::Source;
use crate::store::{self, OpenError, Store};
use crate::workload::Workload;

/// The most requests that wait for the device at once.
const FUSE_THREADS: usize = 48;
const TICK: Duration = Duration::from_secs(1);
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// After a signal, open files are served for this long.
const GRACE: Duration = Duration::from_secs(5);
const LOCK_PATIENCE: Duration = Duration::from_secs(3);

/// What the threads of a mount share.
pub struct Daemon {
    pub settings: Settings,
    pub store_path: PathBuf,
    pub server: Arc<Server>,
    pub fs: Arc<Filesystem>,
    pub ledger: Ledger,
    pub orders: Orders,
    pub journal: Journal,
    pub probe_error: Mutex<Option<String>>,
}

enum Event {
    Signal,
    Unmounted(io::Result<()>),
}

/// Mounts, calls `ready`, and serves until it is unmounted or signalled. The process must exit
/// soon after: that is what ends the threads that still wait for requests.
pub fn run(mut settings: Settings, ready: impl FnOnce()) -> Result<()> {
    check_paths(&mut settings)?;
    check_fuse(&settings)?;
    let runtime_dir = Socket::runtime_dir()?;
    let listener = settings.metrics.as_mut().map(listen).transpose()?;
    let daemon = Arc::new(Daemon::open(settings)?);
    let (events, inbox) = unbounded();
    forward_signals(events.clone())?;

    let mountpoint = &daemon.settings.mountpoint;
    let mut session = start_session(&daemon)?;
    let mut unmounter = session.unmount_callable();
    let mounted =
        mounts::find_canonical(mountpoint)?.context("the mount vanished as it was made")?;
    let socket = Socket::listen(&runtime_dir, &mounted, daemon.clone())?;
    listener.map(|listener| web::serve(listener, &daemon)).transpose()?;
    let optimizer = spawn("optimizer", {
        let daemon = daemon.clone();
        move || optimizer::run(&daemon)
    })?;
    let server = daemon.server.clone();
    spawn("mapper", move || server.mapper.run(&server))?;
    spawn("session", move || drop(events.send(Event::Unmounted(session.run()))))?;
    info!(source = ?daemon.settings.source, ?mountpoint, "mounted");
    // The directory that it was started in may be one that somebody wants to unmount.
    std::env::set_current_dir("/")?;
    ready();
    let _ = sd_notify::notify(&[NotifyState::Ready]);

    let mut saved = Instant::now();
    let result = loop {
        match inbox.recv_timeout(TICK) {
            Ok(Event::Unmounted(result)) => break result,
            Ok(Event::Signal) | Err(RecvTimeoutError::Disconnected) => {
                let result = unmounter.unmount();
                if inbox.recv_timeout(GRACE).is_err() {
                    warn!("files are still open; their readers will get errors");
                }
                break result;
            }
            Err(RecvTimeoutError::Timeout) => _ = survives(|| daemon.fs.tick()),
        }
        if saved.elapsed() > SAVE_INTERVAL {
            survives(|| daemon.ledger.save_visited(&daemon.server));
            saved = Instant::now();
        }
    };

    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    drop(socket);
    daemon.orders.stop();
    if optimizer.join().is_err() {
        error!("the optimizer had panicked");
    }
    daemon.fs.finish_visits();
    daemon.server.access_log.iter().for_each(AccessLog::flush);
    daemon.ledger.save_all(&daemon.server);
    daemon.server.store.close();
    info!("unmounted");
    result.context("the FUSE session failed")
}

impl Daemon {
    fn open(settings: Settings) -> Result<Self> {
        set_limits();
        map_large_buffers();
        let mut source = Source::open(&settings.source).map_err(|error| {
            anyhow!(
                "cannot open SRC {}: {}; give a directory that this user can read",
                settings.source.display(),
                cause(error)
            )
        })?;
        let store_path =
            settings.store.clone().unwrap_or_else(|| settings.source.join(store::DEFAULT_NAME));
        let store = open_store(&store_path)
            .map_err(|error| anyhow!("cannot use the store {}: {error}", store_path.display()))?;
        logging::start(&settings, &store)?;
        source.hide(store.dir())?;
        source.filter = settings.filter.clone();

        let mut server = Server::new(source, store, Workload::new(settings.adaptation));
        if let Some(path) = &settings.access_log {
            let advice = |error| {
                anyhow!(
                    "cannot open {}: {}; choose another --access-log",
                    path.display(),
                    cause(error)
                )
            };
            server.access_log =
                Some(AccessLog::open(path, settings.access_log_bytes).map_err(advice)?);
        }
        let server = Arc::new(server);
        let given = settings.seek_model.clone().map(Devices::same);
        if let Some(devices) = given.or_else(|| calibrate::saved(&server)) {
            server.set_devices(devices);
        }
        let (fs, ledger) = (Arc::new(Filesystem::new(server.clone())?), Ledger::load(&server)?);
        fs.swapper(|swapper| swapper.recover())?;
        Ok(Self {
            settings,
            store_path,
            server,
            fs,
            ledger,
            orders: Orders::default(),
            journal: Journal::default(),
            probe_error: None.into(),
        })
    }
}

/// umount(8) returns while the daemon is still saving, so a lock is given a moment to go.
fn open_store(path: &Path) -> Result<Store, OpenError> {
    let started = Instant::now();
    loop {
        match Store::open(CWD, path) {
            Err(OpenError::Locked) if started.elapsed() < LOCK_PATIENCE => thread::sleep(TICK / 20),
            opened => return opened,
        }
    }
}

/// Takes all the descriptors allowed, and gives up root's right to exceed quotas, which every
/// user's writes would otherwise have. Threads started later inherit both.
fn set_limits() {
    let limit = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });
    if let Ok(mut sets) = capabilities(None) {
        sets.effective.remove(CapabilitySet::SYS_RESOURCE);
        let _ = set_capabilities(None, sets);
    }
}

/// Each FUSE thread has a zeroed buffer of 16 MiB, which costs nothing while it is a mapping of its
/// own. Left to itself, glibc soon takes such buffers from the heap, and writes every page.
fn map_large_buffers() {
    #[cfg(target_env = "gnu")]
    for parameter in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: it only changes where later allocations come from.
        unsafe { libc::mallopt(parameter, 8 << 20) };
    }
}

fn start_session(daemon: &Daemon) -> Result<Session<Adapter>> {
    let settings = &daemon.settings;
    let mut config = fuser::Config::default();
    config.mount_options = vec![
        MountOption::FSName(settings.source.to_string_lossy().into()),
        // fuser passes its own `Subtype` only to the helper, not to a direct mount.
        MountOption::CUSTOM("subtype=colfs".into()),
    ];
    config.mount_options.extend(settings.allow_other.then_some(MountOption::DefaultPermissions));
    config.mount_options.extend(settings.options.iter().cloned());
    config.acl = if settings.allow_other { SessionACL::All } else { SessionACL::Owner };
    config.n_threads = Some(FUSE_THREADS);

    let crew = Crew::new(thread::available_parallelism().map_or(1, usize::from));
    let adapter = Adapter::new(
        daemon.fs.clone(),
        Modes {
            page_cache: settings.page_cache,
            shared: settings.allow_other,
            passthrough: settings.passthrough,
        },
        crew.clone(),
    );
    let session = Session::new(adapter, &settings.mountpoint, &config).map_err(|error| {
        let remedy = match error.kind() {
            io::ErrorKind::NotFound => "install fusermount3 (the fuse3 package), or mount as root",
            _ if error.to_string().contains("allow_other") => {
                "add user_allow_other to /etc/fuse.conf"
            }
            _ => "check that this user may use /dev/fuse and write to MNT",
        };
        anyhow!("cannot mount at {}: {}; {remedy}", settings.mountpoint.display(), cause(error))
    })?;
    crew.attach(session.as_fd().try_clone_to_owned()?);
    Ok(session)
}

fn forward_signals(events: Sender<Event>) -> io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    spawn("signals", move || signals.forever().for_each(|_| drop(events.send(Event::Signal))))
        .map(drop)
}

fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name(name.into()).spawn(body)
}

//! The life of a mount, from checking its arguments to letting go of the store.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use colfs_plan::Placement;
use colfs_system::{catch_panic, cause};
use colfs_workload::Workload;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};
use fuser::{MountOption, Session, SessionACL};
use rustix::fs::CWD;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::{error, info, warn};

use super::control::Socket;
use super::preflight::{check_fuse, check_paths, listen};
use super::{Daemon, Event, Settings, logging, mounts, process, systemd, web};
use crate::fs::{self, Adapter, Filesystem, WorkerPool};
use crate::optimizer::{self, calibrate};
use crate::serve::Server;
use crate::serve::access::AccessLog;
use crate::source::Source;
use crate::store::{self, OpenError, Store};

const TICK: Duration = Duration::from_secs(1);
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// After a signal, open files are served for this long.
const GRACE: Duration = Duration::from_secs(5);
/// How long a mount waits for another daemon to unlock the store.
const LOCK_PATIENCE: Duration = Duration::from_secs(3);

/// Mounts, calls `ready`, and serves until it is unmounted or signalled. `ready` is given the file
/// for a detached daemon's standard error. The process must exit soon after: that is what ends the
/// threads that still wait for requests.
pub(crate) fn run(mut settings: Settings, ready: impl FnOnce(Option<File>)) -> Result<()> {
    check_paths(&mut settings)?;
    check_fuse(&settings)?;
    let threads = process::prepare(&settings.memory)?;
    let runtime_dir = Socket::runtime_dir()?;
    let listener = settings.metrics.as_mut().map(listen).transpose()?;
    let (events, inbox) = unbounded();
    let (daemon, stderr) = Daemon::open(settings, events.clone())?;
    let daemon = Arc::new(daemon);
    forward_signals(events.clone())?;

    let mountpoint = &daemon.settings.mountpoint;
    let mut session = start_session(&daemon, threads)?;
    let (mut unmounter, kernel) = (session.unmount_callable(), session.notifier());
    let mounted =
        mounts::find_canonical(mountpoint)?.context("the mount vanished as it was made")?;
    let socket = Socket::listen(&runtime_dir, &mounted, daemon.clone())?;
    listener.map(|listener| web::serve(listener, &daemon)).transpose()?;
    let mut optimizer = Some(spawn("optimizer", {
        let context = daemon.optimizer.clone();
        move || optimizer::run(&context)
    })?);
    let server = daemon.server.clone();
    spawn("mapper", move || server.mapper.run(&server))?;
    let (connected, is_connected) = unbounded();
    spawn("leases", {
        let (fs, kernel) = (daemon.fs.clone(), kernel.clone());
        move || fs.tend_leases(kernel, || _ = connected.send(()))
    })?;
    is_connected.recv()?;
    let is_ending = Arc::new(AtomicBool::new(false));
    spawn("invalidator", {
        let (daemon, is_ending) = (daemon.clone(), is_ending.clone());
        move || {
            while !is_ending.load(Relaxed) {
                catch_panic(|| fs::invalidate(&daemon.fs, &kernel, daemon.settings.memory.nodes));
            }
        }
    })?;
    let session = spawn("session", move || drop(events.send(Event::Unmounted(session.run()))))?;
    wait_for_threads(threads, &session, &inbox)?;
    info!(source = ?daemon.settings.source, ?mountpoint, "mounted");
    // Leave the starting directory, so that the daemon does not keep its filesystem busy.
    std::env::set_current_dir("/")?;
    ready(stderr);
    systemd::notify("READY=1");

    let mut saved = Instant::now();
    let result = loop {
        match inbox.recv_timeout(TICK) {
            Ok(Event::Unmounted(result)) => break result,
            // MNT was unmounted already and may belong to another mount by now, so do not unmount
            // it.
            Ok(Event::Signal) if optimizer.is_none() => break Ok(()),
            Ok(Event::Signal) | Err(RecvTimeoutError::Disconnected) => {
                is_ending.store(true, Relaxed);
                let result = unmounter.unmount();
                if inbox.recv_timeout(GRACE).is_err() {
                    warn!("files are still open; their readers will get errors");
                }
                break result;
            }
            Ok(Event::Release(_done)) => daemon.let_go_of_store(optimizer.take()),
            Err(RecvTimeoutError::Timeout) => _ = catch_panic(|| daemon.fs.tick()),
        }
        colfs_system::trim_above(daemon.settings.memory.total / 4 * 3);
        if saved.elapsed() > SAVE_INTERVAL && optimizer.is_some() {
            catch_panic(|| daemon.optimizer.tables.save_visited());
            saved = Instant::now();
        }
    };

    is_ending.store(true, Relaxed);
    systemd::notify("STOPPING=1");
    drop(socket);
    daemon.let_go_of_store(optimizer);
    let synced = daemon.fs.sync_if_written();
    info!("unmounted");
    synced.context("cannot sync what was written")?;
    result.context("the FUSE session failed")
}

/// Waits until all FUSE threads have started. A limit on threads or memory can end the session
/// during startup, and the mount command must report that.
fn wait_for_threads(
    threads: usize,
    session: &JoinHandle<()>,
    inbox: &Receiver<Event>,
) -> Result<()> {
    while process::running_threads()? < threads {
        if session.is_finished() {
            for event in inbox.try_iter() {
                if let Event::Unmounted(Err(error)) = event {
                    bail!("cannot start serving: {}; check `ulimit -u` and TasksMax", cause(error));
                }
            }
            bail!("it was unmounted as it started");
        }
        thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

impl Daemon {
    /// Stops the `optimizer`, saves what was learned and unlocks the store, unless that is done.
    fn let_go_of_store(&self, optimizer: Option<JoinHandle<()>>) {
        let Some(optimizer) = optimizer else { return };
        self.optimizer.commands.stop();
        if optimizer.join().is_err() {
            error!("the optimizer had panicked");
        }
        self.fs.finish_visits();
        self.server.access_log.iter().for_each(AccessLog::flush);
        self.optimizer.tables.save_all();
        self.server.store.close();
    }

    /// Opens the source and the store, and loads the saved state. Also returns the file for a
    /// detached daemon's standard error.
    fn open(settings: Settings, events: Sender<Event>) -> Result<(Self, Option<File>)> {
        let mut source = Source::open(&settings.source).map_err(|error| {
            anyhow!(
                "cannot open SRC {}: {}; give a directory that this user can read",
                settings.source.display(),
                cause(error)
            )
        })?;
        let store_path =
            settings.store.clone().unwrap_or_else(|| settings.source.join(store::DEFAULT_NAME));
        let mut store = open_store(&store_path)
            .map_err(|error| anyhow!("cannot use the store {}: {error}", store_path.display()))?;
        ensure!(
            !(settings.optimizer.placement == Placement::InPlace && store.has_lingerer()?),
            "a bind mount or a container still has an earlier mount of SRC, under which files must \
             not be reordered in place; unmount that first"
        );
        let stderr = logging::start(&settings, &store)?;
        source.limit_memory(&settings.memory);
        store.limit_memory(&settings.memory);
        source.hide(store.dir())?;
        source.filter = settings.filter.clone();

        let workload = Workload::new(settings.adaptation, settings.memory.tables);
        let mut server = Server::new(source, store, workload, settings.seek_model.clone())?;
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
        let fs = Arc::new(Filesystem::new(server.clone(), settings.modes)?);
        let load = || {
            if settings.seek_model.is_none() {
                calibrate::load(&server)?;
            }
            fs.swapper().recover()?;
            optimizer::Context::load(settings.optimizer.clone(), server.clone(), fs.clone())
                .map(Arc::new)
        };
        let optimizer = load().map_err(|error| {
            anyhow!(
                "cannot read the store {}: {}; mount again, or delete that file to do without it",
                store_path.display(),
                cause(error)
            )
        })?;
        Ok((Self { settings, store_path, server, fs, optimizer, events }, stderr))
    }
}

/// Opens the store, retrying briefly if it is locked: umount(8) returns while the previous daemon
/// is still saving.
fn open_store(path: &Path) -> Result<Store, OpenError> {
    let started = Instant::now();
    loop {
        match Store::open(CWD, path) {
            Err(OpenError::Locked) if started.elapsed() < LOCK_PATIENCE => thread::sleep(TICK / 20),
            opened => return opened,
        }
    }
}

fn start_session(daemon: &Daemon, threads: usize) -> Result<Session<Adapter>> {
    let settings = &daemon.settings;
    let mut config = fuser::Config::default();
    config.mount_options = vec![
        MountOption::FSName(settings.source.to_string_lossy().into()),
        // fuser passes its own `Subtype` only to the helper, not to a direct mount.
        MountOption::CUSTOM("subtype=colfs".into()),
    ];
    config.mount_options.extend(settings.modes.shared.then_some(MountOption::DefaultPermissions));
    config.mount_options.extend(settings.options.iter().cloned());
    config.acl = if settings.modes.shared { SessionACL::All } else { SessionACL::Owner };
    config.n_threads = Some(threads);

    let workers = WorkerPool::new(thread::available_parallelism().map_or(1, usize::from));
    let adapter = Adapter::new(daemon.fs.clone(), workers.clone(), threads);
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
    workers.attach(session.as_fd().try_clone_to_owned()?);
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

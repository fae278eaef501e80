//! The life of a daemon, from taking up a mount to letting go of its store.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use colfs_system::{catch_panic, cause, close_inherited};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::{error, info, warn};

use super::control::Socket;
use super::protocol::{Response, send};
use super::resources::{Inherited, Resources};
use super::restart::{Handover, goes_on};
use super::systemd::{self, READY, STOPPING};
use super::{
    Daemon, Event, Settings, datanode, logging, process, runtime, supervisor, viewers, web,
};
use crate::fs::{self, Adapter};
use crate::optimizer;
use crate::serve::access::AccessLog;

const TICK: Duration = Duration::from_secs(1);
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// The longest that mounting waits for the probe of a network.
const PROBE_PATIENCE: Duration = Duration::from_secs(5);
/// After a signal, open files are served for this long.
const GRACE: Duration = Duration::from_secs(5);

/// Mounts, calls `ready`, and serves until it is unmounted or signalled. `ready` is given the file
/// for a detached daemon's standard error. The process must exit soon after: that is what ends the
/// threads that still wait for requests.
pub(crate) fn run(settings: Settings, ready: impl FnOnce(Option<File>)) -> Result<()> {
    let mut stored = Inherited::claim(systemd::stored())?;
    process::prepare(&settings.memory)?;
    let runtime_dir = runtime::create_dir()?;
    let survivor = Resources::inherit(&mut stored).ok();
    let survivor =
        survivor.filter(|old| matches!(old.manifest.get().mount().is_uppermost(), Ok(true)));
    drop(stored);
    let resources = Arc::new(survivor.map_or_else(|| Resources::acquire(settings.clone()), Ok)?);
    let (mut has_started, is_new) = (false, !resources.manifest.get().has_served);
    let ready = |stderr| {
        has_started = true;
        ready(stderr);
    };
    let result = match settings.is_supervised || systemd::is_listening() {
        true => supervisor::run(&settings, &resources, &runtime_dir, ready),
        false => Running::start(settings, resources.clone(), None).and_then(|run| run.serve(ready)),
    };
    if is_new && !has_started {
        resources.unmount()?;
    }
    result
}

/// Like [`run`], for a mount whose descriptors an earlier process has passed on under these names.
pub(crate) fn take_over(
    settings: Settings,
    descriptors: Vec<(String, RawFd)>,
    ready: impl FnOnce(Option<File>),
) -> Result<()> {
    // It would be named `exe` if it was started through /proc.
    rustix::thread::set_name(c"colfs")?;
    let mut inherited = Inherited::claim(descriptors)?;
    let resources = Arc::new(Resources::inherit(&mut inherited)?);
    let handover = Handover::inherit(&mut inherited);
    let started = Running::start(settings, resources.clone(), handover.as_ref());
    if let (Err(error), Some(handover)) = (&started, &handover) {
        handover.fall_back(&resources, error);
    }
    started?.serve(|stderr| {
        ready(stderr);
        handover.into_iter().for_each(Handover::finish);
    })
}

/// A daemon whose threads have started, as its main thread sees it.
struct Running {
    daemon: Arc<Daemon>,
    inbox: Receiver<Event>,
    socket: Option<Socket>,
    /// `None` once the store has been let go.
    optimizer: Option<JoinHandle<()>>,
    /// `None` until a filesystem of the mount may be on a network.
    warmer: Option<JoinHandle<()>>,
    is_ending: Arc<AtomicBool>,
    stderr: Option<File>,
}

impl Running {
    fn start(
        settings: Settings,
        resources: Arc<Resources>,
        handover: Option<&Handover>,
    ) -> Result<Self> {
        let manifest = resources.manifest.get();
        let settings = manifest.clone().resolve(settings);
        let threads = process::prepare(&settings.memory)?;
        let stderr = logging::start(&settings, resources.log.as_ref())?;
        let (events, inbox) = unbounded();
        forward_signals(events.clone())?;
        let daemon = Arc::new(Daemon::open(settings, resources, threads, events.clone())?);
        let Daemon { settings, resources, fs, server, workers, .. } = &*daemon;
        server.stats.start(handover.and_then(Handover::counters));

        let adapter = Adapter::new(fs.clone(), workers.clone(), threads);
        let mut config = settings.fuse_config();
        config.n_threads = Some(threads);
        let session = fs::attach(adapter, resources.device.as_fd(), manifest.offer, config)?;
        workers.attach(resources.device.try_clone()?);
        if manifest.has_served {
            fs.assume_earlier_use();
        }
        let bequeathed = fs.resume_handles(handover.is_some());
        resources.manifest.update(|manifest| manifest.has_served = true)?;

        let socket = Socket::listen(&runtime::create_dir()?, daemon.clone())?;
        resources.metrics.iter().try_for_each(|listener| web::serve(listener, &daemon))?;
        let is_ending = start_helpers(&daemon, session.notifier())?;
        let session = spawn("session", move || drop(events.send(Event::Unmounted(session.run()))))?;
        wait_for_threads(threads, &session, &inbox)?;
        if !manifest.has_served {
            daemon.probe_network()?;
        }
        let optimizer = Some(daemon.start_optimizer()?);
        viewers::listen_if_wanted(&daemon);
        for number in HashSet::<RawFd>::from_iter(bequeathed) {
            // SAFETY: the handles use duplicates, and the old program can no longer be called back.
            unsafe { close_inherited(number) };
        }
        let (source, mountpoint) = (&settings.source, &settings.mountpoint);
        info!(?source, ?mountpoint, "{}", if manifest.has_served { "resumed" } else { "mounted" });
        // Leave the starting directory, so that the daemon does not keep its filesystem busy.
        std::env::set_current_dir("/")?;
        Ok(Self { daemon, inbox, socket: Some(socket), optimizer, warmer: None, is_ending, stderr })
    }

    fn serve(mut self, ready: impl FnOnce(Option<File>)) -> Result<()> {
        ready(self.stderr.take());
        systemd::notify(READY);
        let (daemon, mut saved) = (self.daemon.clone(), Instant::now());
        let result = loop {
            self.start_warmer_if_needed();
            match self.inbox.recv_timeout(TICK) {
                Ok(Event::Unmounted(result)) => break result,
                Ok(Event::Signal) if self.optimizer.is_none() => break Ok(()),
                Ok(Event::Signal) | Err(RecvTimeoutError::Disconnected) => break self.unmount(),
                Ok(Event::Release(_done)) => self.let_go_of_store(),
                Ok(Event::Restart(program, client)) => self.restart(&program, &client),
                Err(RecvTimeoutError::Timeout) => {
                    catch_panic(|| daemon.fs.tick());
                    viewers::listen_if_wanted(&daemon);
                }
            }
            colfs_system::trim_above(daemon.settings.memory.total / 4 * 3);
            if saved.elapsed() > SAVE_INTERVAL && self.optimizer.is_some() {
                catch_panic(|| daemon.save_changes());
                saved = Instant::now();
            }
        };

        self.is_ending.store(true, Relaxed);
        self.socket.take();
        self.let_go_of_store();
        let synced = daemon.fs.sync_if_written();
        info!("unmounted");
        synced.context("cannot sync what was written")?;
        result.context("the FUSE session failed")
    }

    /// If the thread cannot be started, the next call tries again.
    fn start_warmer_if_needed(&mut self) {
        if self.warmer.is_none() && self.daemon.server.volumes.may_have_network() {
            let context = self.daemon.optimizer.clone();
            self.warmer = spawn("warmer", move || optimizer::warmer::run(&context)).ok();
        }
    }

    /// Unmounts, and gives the files that are open a little longer.
    fn unmount(&self) -> io::Result<()> {
        self.is_ending.store(true, Relaxed);
        let (result, deadline) = (self.daemon.resources.unmount(), Instant::now() + GRACE);
        if self.inbox.recv_deadline(deadline).is_err() {
            warn!("files are still open; their readers will get errors");
        }
        result
    }

    /// Hands the mount to `program`. If that fails, tells `client` why and goes on.
    fn restart(&mut self, program: &Path, client: &UnixStream) {
        let mut restart = || {
            self.stop_optimizer().context("MNT has been unmounted")?;
            let failure = self.daemon.hand_over(program, client);
            self.daemon.optimizer.commands.reopen();
            self.optimizer = Some(self.daemon.start_optimizer()?);
            failure
        };
        if let Err(error) = restart() {
            warn!(error = format!("{error:#}"), "cannot restart");
            self.daemon.is_restarting.store(false, Relaxed);
            let _ = send(client, &Response::Failed(goes_on(error)));
        }
    }

    /// Returns `None` if it had been stopped already.
    fn stop_optimizer(&mut self) -> Option<()> {
        let optimizer = self.optimizer.take()?;
        self.daemon.optimizer.commands.stop();
        if optimizer.join().is_err() {
            error!("the optimizer had panicked");
        }
        Some(())
    }

    /// Stops the optimizer, saves what was learned and unlocks the store, unless that is done.
    fn let_go_of_store(&mut self) {
        if self.optimizer.is_some() {
            systemd::notify(STOPPING);
        }
        let Some(()) = self.stop_optimizer() else { return };
        let daemon = &self.daemon;
        daemon.save();
        daemon.server.access_log.iter().for_each(AccessLog::flush);
        daemon.optimizer.verdict().inspect(|verdict| info!("{verdict}"));
        daemon.server.store.close();
    }
}

impl Daemon {
    /// Probes a source that may be on a network, before readers come and disturb the timings.
    fn probe_network(&self) -> io::Result<()> {
        if self.server.volumes.source.remote().is_some() {
            let (context, (ended, has_ended)) = (self.optimizer.clone(), unbounded());
            spawn("probe", move || {
                optimizer::warmer::probe_source(&context);
                let _ = ended.send(());
            })?;
            let _ = has_ended.recv_timeout(PROBE_PATIENCE);
        }
        Ok(())
    }

    fn start_optimizer(&self) -> io::Result<JoinHandle<()>> {
        let context = self.optimizer.clone();
        spawn("optimizer", move || optimizer::run(&context))
    }
}

/// Starts the threads that map files and keep the `kernel`'s cache current. Returns the flag that
/// ends the invalidator.
fn start_helpers(daemon: &Arc<Daemon>, kernel: fuser::Notifier) -> Result<Arc<AtomicBool>> {
    let server = daemon.server.clone();
    spawn("mapper", move || server.mapper.run(&server))?;
    if daemon.settings.datanode.is_some() {
        datanode::stop_readahead(&daemon.resources.manifest.get().mount());
        let server = daemon.server.clone();
        spawn("namenode", move || datanode::follow_namenode(&server))?;
    }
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
            let Daemon { fs, settings, invalidating, .. } = &*daemon;
            while !is_ending.load(Relaxed) {
                catch_panic(|| fs::invalidate(fs, (&kernel, invalidating), settings.memory.nodes));
            }
        }
    })?;
    Ok(is_ending)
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

fn forward_signals(events: Sender<Event>) -> io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    spawn("signals", move || signals.forever().for_each(|_| drop(events.send(Event::Signal))))
        .map(drop)
}

fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name(name.into()).spawn(body)
}

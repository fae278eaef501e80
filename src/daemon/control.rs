//! The control socket: one JSON request a connection, answered by progress lines and a result.
//!
//! It lives in a runtime directory that only its user can enter, since the store may lie under the
//! mount, and is named after the mount's device number, which any path to the mount leads to.

use std::fs::{self, DirBuilder};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use rustix::process::geteuid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};

use super::cause;
use super::mount::Daemon;
use super::mounts::{self, Mounted};
use super::optimizer::Task;
use crate::store;
use crate::workload::NamedPattern;

const MAX_REQUEST_BYTES: u64 = 256 << 20;
/// A mount appears a moment before its socket does.
const STARTUP: Duration = Duration::from_secs(2);

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Status,
    Patterns,
    Optimize { force: bool, patterns: Vec<NamedPattern> },
    Verify,
    Overview { layouts: bool },
    Pause(bool),
    Drop(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Progress {
    pub task: String,
    pub done: usize,
    pub total: usize,
}

#[derive(Serialize, Deserialize)]
enum Response {
    Progress(Progress),
    Done(Value),
    Failed(String),
}

/// Where the socket may be, best first.
fn runtime_dirs() -> [PathBuf; 2] {
    let uid = geteuid().as_raw();
    let run = if uid == 0 { "/run/colfs".into() } else { format!("/run/user/{uid}/colfs") };
    [run.into(), format!("/tmp/colfs-{uid}").into()]
}

fn is_private(dir: &Path) -> bool {
    let private = |meta: fs::Metadata| {
        meta.is_dir() && meta.uid() == geteuid().as_raw() && meta.mode() & 0o077 == 0
    };
    fs::symlink_metadata(dir).is_ok_and(private)
}

/// A daemon's socket, which is removed when this is dropped.
pub(super) struct Socket {
    path: PathBuf,
    inode: u64,
}

impl Socket {
    pub fn runtime_dir() -> Result<PathBuf> {
        let usable = |dir: &PathBuf| {
            let _ = DirBuilder::new().mode(0o700).create(dir);
            is_private(dir)
        };
        let [run, tmp] = runtime_dirs();
        let advice = format!("{} is not this user's private directory; remove it", tmp.display());
        [run, tmp].into_iter().find(usable).context(advice)
    }

    pub fn listen(dir: &Path, mount: &Mounted, daemon: Arc<Daemon>) -> io::Result<Self> {
        let path = dir.join(&mount.device);
        // Device numbers are unique among live mounts, so whatever is there is left over.
        let _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path)?;
        std::thread::Builder::new().name("control".into()).spawn(move || {
            for stream in listener.incoming().flatten() {
                let daemon = daemon.clone();
                let _ = std::thread::Builder::new().spawn(move || converse(&stream, &daemon));
            }
        })?;
        Ok(Self { inode: fs::metadata(&path)?.ino(), path })
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // By now the device number may belong to a new mount.
        if fs::metadata(&self.path).is_ok_and(|meta| meta.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn converse(stream: &UnixStream, daemon: &Daemon) -> io::Result<()> {
    let mut line = String::new();
    BufReader::new(stream.take(MAX_REQUEST_BYTES)).read_line(&mut line)?;
    // The work goes on if the client leaves.
    let mut progress = |progress| drop(send(stream, &Response::Progress(progress)));
    let request = serde_json::from_str(&line).context("the daemon is another version; remount");
    match request.and_then(|request| answer(daemon, request, &mut progress)) {
        Ok(value) => send(stream, &Response::Done(value)),
        Err(error) => send(stream, &Response::Failed(format!("{error:#}"))),
    }
}

fn answer(daemon: &Daemon, request: Request, progress: &mut dyn FnMut(Progress)) -> Result<Value> {
    let server = &daemon.server;
    if matches!(request, Request::Patterns | Request::Optimize { .. }) {
        server.mapper.wait();
    }
    daemon.fs.catch_up();
    Ok(match request {
        Request::Status => to_value(daemon.status()),
        Request::Patterns => to_value(server.workload.export()),
        Request::Optimize { force, patterns } => {
            to_value(daemon.orders.give(Task::Optimize { force, patterns }, progress)?)
        }
        Request::Drop(table) => {
            to_value(daemon.orders.give(Task::Drop(table), progress).map(drop)?)
        }
        Request::Pause(paused) => to_value(daemon.orders.set_paused(paused)?),
        Request::Overview { layouts } => to_value(daemon.overview(layouts)),
        Request::Verify => {
            let mut progress =
                |done, total| progress(Progress { task: "verifying".into(), done, total });
            let stored = store::verify(&server.source, &server.store, &mut progress)?;
            to_value([stored, store::verify_in_place(&server.source, progress)].concat())
        }
    }?)
}

fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

/// A connection to the daemon of one mount.
pub struct Client(UnixStream);

impl Client {
    /// The colfs mount at `path`, or an error that says why there is none.
    pub fn mount_at(path: &Path) -> Result<Mounted> {
        let shown = path.display();
        let found = mounts::find(path);
        let found =
            found.map_err(|e| anyhow!("cannot find {shown}: {}; check the path", cause(e)))?;
        found
            .with_context(|| format!("{shown} is not a colfs mount; give the MNT of `colfs mount`"))
    }

    pub fn connect(mount: &Mounted) -> Result<Self> {
        let (started, shown) = (Instant::now(), mount.path.display());
        loop {
            let mut dirs = runtime_dirs().into_iter().filter(|dir| is_private(dir));
            if let Some(stream) =
                dirs.find_map(|dir| UnixStream::connect(dir.join(&mount.device)).ok())
            {
                return Ok(Self(stream));
            }
            if mount.is_dead() {
                bail!("the daemon of {shown} has died; mount it again, or run `colfs umount`");
            }
            if started.elapsed() > STARTUP {
                bail!("cannot reach the daemon of {shown}; run this as the user who mounted it");
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// Sends one request to the mount at `path`, and waits for its result.
    pub fn call<T: DeserializeOwned>(
        path: &Path,
        request: &Request,
        mut progress: impl FnMut(Progress),
    ) -> Result<T> {
        let Self(stream) = Self::connect(&Self::mount_at(path)?)?;
        send(&stream, request)?;
        for line in BufReader::new(&stream).lines() {
            match serde_json::from_str(&line?)? {
                Response::Progress(step) => progress(step),
                Response::Done(value) => return Ok(serde_json::from_value(value)?),
                Response::Failed(message) => bail!(message),
            }
        }
        bail!("the daemon stopped before it answered; see its log")
    }

    /// Returns when the daemon has exited, which closes a connection that has asked nothing.
    pub fn wait_for_exit(mut self, patience: Duration) -> io::Result<()> {
        self.0.set_read_timeout(Some(patience))?;
        match self.0.read(&mut [0]) {
            Err(error) if error.kind() != io::ErrorKind::ConnectionReset => Err(error),
            _ => Ok(()),
        }
    }
}

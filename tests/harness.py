"""Runs colfs and its mounts for the tests."""

import ctypes
import json
import os
import signal
import subprocess
import tempfile
import threading
import time
import urllib.error
import urllib.request
import weakref
from contextlib import contextmanager
from pathlib import Path

import html5lib
import pytest

ROOT = Path(__file__).parent.parent
COLFS = os.environ.get("COLFS_BIN", str(ROOT / "target/release/colfs"))
NOREPLACE, EXCHANGE = 1, 2
# A daemon that outlives this is killed, which also frees a test that is stuck inside its mount.
DAEMON_SECONDS = 230
TRACER_SECONDS = 3

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def colfs(*arguments, check=True, prefix=(), timeout=200):
    command = [*prefix, COLFS, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def report(*arguments, **options):
    return json.loads(colfs(*arguments, "--json", **options).stdout)


def refusal(*arguments, **options):
    """The one line with which a command fails."""
    result = colfs(*arguments, check=False, **options)
    assert result.returncode in (1, 2), result.stdout + result.stderr
    [line] = result.stderr.splitlines()
    return line


def outside_data(name):
    if "COLFS_TEST_DATA" not in os.environ:
        pytest.skip("COLFS_TEST_DATA is not set")
    return Path(os.environ["COLFS_TEST_DATA"]).resolve() / name


def write_s3_model(path, like_rclone=False):
    """Saves the model of an object store, for `--seek-model`."""
    shared = {"bytes_per_second": 85e6, "parallelism": 16}
    network = {"first_byte_ms": 30, "total_bytes_per_second": 85e6, "request_bytes": 256 << 10}
    network |= {"has_blocks": like_rclone, "reads_in_turn": like_rclone}
    model = {"request_ms": 30, "backward_ms": 0, "forward": {"points": []}, **shared}
    path.write_text(json.dumps(model | {"network": network | shared}))
    return path


def wait_until(condition, seconds=60, meanwhile=lambda: time.sleep(0.05)):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        meanwhile()
    return value


def stop_when(process, condition, ends=lambda: False):
    """Leaves a process stopped at a moment when the condition holds, unless its work `ends`."""
    deadline = time.monotonic() + 60
    while not ends():
        assert time.monotonic() < deadline, "timed out"
        if condition():
            process.send_signal(signal.SIGSTOP)
            flags = os.WSTOPPED | os.WEXITED | os.WNOWAIT
            if process.returncode is None:
                os.waitid(os.P_PID, process.pid, flags)
            if condition():
                return True
            process.send_signal(signal.SIGCONT)
    return False


def rename(old, new, flags):
    libc = ctypes.CDLL(None, use_errno=True)
    return ctypes.get_errno() if libc.renameat2(-100, bytes(old), -100, bytes(new), flags) else 0


def is_mounted(path):
    escaped = str(path).replace(" ", "\\040")
    return any(line.split()[4] == escaped for line in open("/proc/self/mountinfo"))


def is_replaced(path):
    with open(path, "rb") as file:
        return file.read(12) == b"PAR1COLFSREP"


@contextmanager
def kernel_mount(at, *arguments):
    subprocess.run(["mount", *arguments, at], check=True)
    try:
        yield at
    finally:
        subprocess.run(["umount", "--lazy", at], check=True)


def strace(trace, *options):
    """A prefix that runs a command under strace."""
    return ["strace", "-f", "-o", trace, *map(str, options)]


@contextmanager
def tracing(task, *options):
    """Runs strace on a thread, or with -f on a process. The list gets its lines at the end."""
    lines = []
    with tempfile.NamedTemporaryFile("r", errors="replace") as trace:
        command = ["strace", "-o", trace.name, "-p", str(task), *map(str, options)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tracer:
            try:
                assert "attached" in tracer.stderr.readline()
                yield lines
            finally:
                tracer.terminate()
                try:
                    tracer.communicate(timeout=TRACER_SECONDS)
                except subprocess.TimeoutExpired:
                    # To leave a process that is dying, strace waits for its first thread. That
                    # waits for the others, one of which strace may still be holding.
                    tracer.kill()
        lines.extend(trace)


def get(url, **options):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, **options), timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""


def rendered(url, profile):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update --no-proxy-server"
    flags += " --no-sandbox" if os.geteuid() == 0 else ""
    command = ["chromium", *flags.split(), f"--user-data-dir={profile}", url]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return html5lib.parse(dom, namespaceHTMLElements=False)


def cached_bytes(path):
    return int(subprocess.check_output(["fincore", "--bytes", "--noheadings", "-o", "RES", path]))


def evict(*directories):
    """Drops files from the page cache. A cached source is served in place of its layout."""
    for directory in directories:
        for path in Path(directory).rglob("*"):
            try:
                fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            except OSError:
                continue
            try:
                os.fdatasync(fd)
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            except OSError:
                pass
            os.close(fd)


@contextmanager
def repeating(action):
    """Runs an action over and over on another thread, and raises what it raised."""
    stop, failures = threading.Event(), []

    def loop():
        try:
            while not stop.is_set():
                action()
        except BaseException as failure:
            failures.append(failure)

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    if failures:
        raise failures[0]


def swapping(mounted):
    def swap():
        mounted.optimize("--force")
        mounted.evict()

    return repeating(swap)


class Mount:
    started = weakref.WeakSet()

    def __init__(self, source, path, flags, log, seconds=DAEMON_SECONDS, prefix=(), program=COLFS):
        self.source, self.path, self.log = Path(source), Path(path), log
        flags = [str(flag) for flag in flags]
        self.store = Path(
            flags[flags.index("--store") + 1] if "--store" in flags else f"{source}/.colfs"
        )
        if not is_mounted(path):
            self.path.mkdir(exist_ok=True)
        command = [*prefix, program, "mount", source, path, "--log", log, "--announce", *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen(command, process_group=0, **pipes)
        Mount.started.add(self)
        self.watchdog = threading.Timer(seconds, self.kill_all)
        self.watchdog.daemon = True
        self.watchdog.start()
        with self.process.stdout as out, self.process.stderr as errors:
            assert out.readline(), errors.read()

    def __truediv__(self, name):
        return self.path / name

    def status(self):
        return report("status", self.path)

    def table(self):
        [table] = self.status()["tables"]
        return table

    def counter(self, name):
        return self.status()["counters"][name]

    def patterns(self):
        return {frozenset(p["columns"]): p["weight"] for p in report("patterns", self.path)}

    def optimize(self, *flags):
        return report("optimize", self.path, *flags)

    def teach(self, table, patterns, *flags):
        """Optimises for (columns, weight) pairs, with no reads."""
        path = self.log.with_suffix(".json")
        path.write_text(
            json.dumps([{"table": table, "columns": c, "weight": w} for c, w in patterns])
        )
        return self.optimize("--workload", path, *flags)

    def thread(self, name):
        tasks = Path(f"/proc/{self.process.pid}/task").iterdir()
        return next(task.name for task in tasks if (task / "comm").read_text() == f"{name}\n")

    def memory(self, key):
        """A figure of /proc/PID/status, in MiB."""
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) >> 10 for line in lines if line.startswith(key))

    def layouts(self):
        return sorted(self.store.glob("*.layout"))

    def groups(self):
        return sorted(self.store.glob("*.group"))

    def evict(self):
        evict(self.source, self.store)

    def unmount(self):
        colfs("umount", self.path)
        assert self.process.wait(10) == 0

    def kill_all(self):
        """Kills the daemon, and its supervisor if it has one."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)

    def kill(self):
        self.kill_all()
        self.process.wait(30)

    def close(self):
        self.watchdog.cancel()
        self.process.send_signal(signal.SIGTERM)
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.kill()
        if self.process.returncode != 0 and is_mounted(self.path):
            subprocess.run(["fusermount3", "-uz", self.path], check=False)


class Disk:
    """The emulated hard disk."""

    def __init__(self, directory):
        self.path, self.stats = directory / "fs", directory / "dev/stats"
        self.process = subprocess.Popen(
            [COLFS, "disk", directory, "--size=4GiB"], stdout=subprocess.PIPE
        )
        with self.process.stdout as out:
            assert out.readline()

    def counters(self):
        return json.loads(self.stats.read_text())

    @contextmanager
    def fast(self):
        self.stats.write_text("0")
        yield
        os.sync()
        self.stats.write_text("1")

    def close(self):
        self.process.terminate()
        self.process.wait(60)

"""Each system call of a build, a replacement and a restore fails in turn, on a real mount."""

import collections
import os
import re

import pytest

import tables
from harness import as_root, colfs, is_replaced, report, tracing
from tables import names

pytestmark = as_root

# No failure of these may pass without a word.
CHANGING = """fallocate fchmod fchown fdatasync fremovexattr fsetxattr fsync linkat pwrite64
    renameat renameat2 sync_file_range unlinkat utimensat""".split()
# Memory is no file, a real `close` closes even when it fails, and the others carry the kernel's
# requests and their answers.
SPARED = {"mmap", "close", "ppoll", "poll", "writev"}


class Scene:
    """One small file with its sidecar, and the bytes that it must have."""

    def __init__(self, mounted, file, operation):
        self.mounted, self.file, self.operation = mounted, file, operation
        self.path, self.expected = mounted / "t/a.parquet", bytearray(file.read_bytes())
        self.sidecar = file.with_name(".a.parquet.crc").read_bytes()
        self.offset, self.writes = tables.chunks(file)[0]["c001"][0] + 1000, 0
        mounted.teach("t", [(names(1, 5), 10)], "--force")
        self.write()

    def write(self):
        self.writes += 1
        data = self.writes.to_bytes(8)
        with open(self.path, "r+b", buffering=0) as file:
            os.pwrite(file.fileno(), data, self.offset)
            self.expected[self.offset : self.offset + 8] = data
            os.fsync(file.fileno())

    def attempt(self):
        """Returns whether the operation said that it worked."""
        if self.operation == "restore for a writer":
            try:
                self.write()
            except OSError:
                return False
            return True
        command = ["drop", self.mounted.path, "t"]
        if self.operation != "restore":
            command = ["optimize", self.mounted.path, "--force"]
        return colfs(*command, check=False).returncode == 0

    def is_done(self):
        if self.operation == "build":
            return len(self.mounted.layouts()) == 1
        return is_replaced(self.file) == (self.operation == "replace")

    def run(self, *options):
        """Goes through the operation under strace, and returns the calls that it made."""
        mounted, everywhere = self.mounted, self.operation == "restore for a writer"
        if self.operation.startswith("restore"):
            assert mounted.optimize("--force")["files_in_place"] == 1
        task = [mounted.process.pid, "-f"] if everywhere else [mounted.thread("optimizer")]
        logged = mounted.log.stat().st_size
        with open(self.path, "rb") as used, open(self.path, "rb") as unused:
            number = os.fstat(used.fileno()).st_ino
            os.pread(used.fileno(), 100, 5000)
            with tracing(*task, "-e", "trace=%file,%desc,%%statfs", *options) as lines:
                worked = self.attempt()
            failed = [line for line in lines if "INJECTED" in line]
            assert worked or failed
            assert self.is_done() or not worked, failed
            if worked and any(call in CHANGING for call in calls(failed)):
                assert re.search(b"WARN|ERROR", mounted.log.read_bytes()[logged:]), failed

            for _ in ("as it was left", "after a later write"):
                for reader in (used, unused):
                    assert os.pread(reader.fileno(), 1 << 24, 0) == self.expected, failed
                assert self.path.read_bytes() == self.expected, failed
                assert self.path.stat().st_ino == number, failed
                assert self.path.with_name(".a.parquet.crc").read_bytes() == self.sidecar, failed
                self.write()
                assert self.file.read_bytes() == self.expected, failed
        return calls(lines), failed


def calls(lines):
    """The names in lines of a trace. A call that is newer than strace has none."""
    return [
        match[1] for line in lines if (match := re.match(r"(?:\d+ +)?(?!syscall_)(\w+)\(", line))
    ]


@pytest.mark.parametrize(
    "step", [5, pytest.param(1, marks=[pytest.mark.full, pytest.mark.timeout(900)])]
)
@pytest.mark.parametrize("operation", ["build", "replace", "restore", "restore for a writer"])
def test_no_failed_call_loses_a_write_or_goes_unreported(operation, step, mount, source):
    file = tables.write(source / "t/a.parquet", columns=8, row_groups=2)
    tables.write_crc(file)
    flags = ["--in-place"] * (operation != "build")
    mounted = mount(*flags, "--budget=100%", "--settle=1h", seconds=890)
    scene = Scene(mounted, file, operation)
    made, _ = scene.run()

    spared = SPARED | ({"read"} if operation == "restore for a writer" else set())
    seen, faults = collections.Counter(), []
    for call in (call for call in made if call not in spared):
        seen[call] += 1
        faults.append(f"{call}:error=EIO:when={seen[call]}")
        if call in ("open", "openat"):
            faults.append(f"{call}:error=EMFILE:when={seen[call]}+")
    fired = sum(bool(scene.run("-e", f"inject={fault}")[1]) for fault in faults[::step])
    print(f"{fired} of {len(faults[::step])} faults were met")
    assert fired > len(faults[::step]) / 2 > 5

    mounted.unmount()
    assert file.read_bytes() == scene.expected
    assert report("restore", source)["failures"] == []
    kept = [path.name for path in file.parent.glob(".*kept*")]
    assert all(name in mounted.log.read_text() for name in kept)
    assert sorted({*os.listdir(file.parent)} - {*kept}) == [".a.parquet.crc", "a.parquet"]

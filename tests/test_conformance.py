"""pjdfstest and fsx, which scripts/test installs."""

import re
import subprocess

import pytest

from harness import as_root

pytestmark = as_root

PJDFSTEST = """
[features]
posix_fallocate = {}
rename_ctime = {}
utime_now = {}
utimensat = {}
[settings]
naptime = 0.02
allow_remount = false
expected_failures = []
[dummy_auth]
entries = [["nobody", "nogroup"], ["daemon", "daemon"]]
"""
FSX_OPERATIONS = 10_000
FSX = """
[weights]
close_open = 1
read = 10
write = 10
mapread = 10
mapwrite = 10
invalidate = 1
truncate = 1
fsync = 0.05
fdatasync = 0.05
posix_fallocate = 1
punch_hole = 1
sendfile = 1
posix_fadvise = 1
copy_file_range = 1
"""


def test_pjdfstest_passes_whatever_it_passes_on_the_source(mount, tmp_path):
    (tmp_path / "config.toml").write_text(PJDFSTEST)
    (tmp_path / "plain").mkdir()

    def passed(directory):
        command = ["pjdfstest", "-c", tmp_path / "config.toml", "-p", directory]
        output = subprocess.run(command, cwd=directory, capture_output=True, text=True).stdout
        return set(re.findall(r"^(\S+) +ok$", output, re.MULTILINE)), output

    expected, _ = passed(tmp_path / "plain")
    actual, output = passed(mount("--allow-other", "-o", "dev,suid").path)
    print(f"{len(actual)} passed on the mount, {len(expected)} on the source")
    assert len(expected) > 300
    # The C library knows LINK_MAX by filesystem type, so this test skips itself on FUSE.
    assert expected - actual <= {"link::link_count_max"}, re.sub(r"(?m)^\S+ +ok\n", "", output)


def run_fsx(runs, flags, mount, tmp_path):
    """fsx never unmaps what it reads by mapping, so one long run would pass `vm.max_map_count`."""
    (tmp_path / "config.toml").write_text(FSX)
    mounted = mount(*flags, seconds=200 + 30 * runs)
    options = ["-f", tmp_path / "config.toml", "-N", str(FSX_OPERATIONS), "-P", tmp_path]
    for seed in range(1, runs + 1):
        command = ["fsx", *options, "-S", str(seed), mounted / "file"]
        result = subprocess.run(command, capture_output=True, text=True)
        output = f"seed {seed}: {result.stdout}{result.stderr[-3000:]}"
        assert result.returncode == 0 and "A-OK" in result.stdout, output


def test_fsx_runs_clean(mode, mount, tmp_path):
    run_fsx(1, mode, mount, tmp_path)


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_fsx_runs_a_million_operations_clean(mount, tmp_path):
    run_fsx(10**6 // FSX_OPERATIONS, [], mount, tmp_path)

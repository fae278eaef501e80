"""Mounting, unmounting, and what each command says to bad input."""

import os
import re
import shutil
import signal
import subprocess

import pyarrow.parquet as pq
import pytest

import tables
from harness import COLFS, as_root, colfs, is_mounted, refusal, report, wait_until


def test_a_daemon_returns_mounted_and_umount_frees_the_store(source, tmp_path):
    (source / "f").write_text("data")
    at, log = tmp_path / "my mount", tmp_path / "daemon.log"
    at.mkdir()
    try:
        for _ in range(3):
            colfs("mount", source, at, "--daemon", "--log", log, "--seek-model=hdd", timeout=20)
            assert (os.listdir(at), (at / "f").read_text()) == (["f"], "data")
            assert "No table has been read yet" in colfs("status", at).stdout
            colfs("umount", at)
    finally:
        colfs("umount", at, check=False)
    assert not is_mounted(at)
    assert log.read_text().count(" unmounted") == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_unmounts_and_saves(number, mount, wide, hot):
    mounted = mount("--observe")
    tables.query(mounted / "t/a.parquet", hot, wide)
    mounted.process.send_signal(number)
    assert mounted.process.wait(20) == 0
    assert not is_mounted(mounted.path)
    assert mount("--observe").patterns() == {frozenset(hot): 4}


def test_a_busy_mount_refuses_umount_but_not_a_signal(mount, wide):
    mounted = mount()
    fd = os.open(mounted / "t/a.parquet", os.O_RDONLY)
    assert "close the files" in refusal("umount", mounted.path)
    mounted.process.terminate()
    wait_until(lambda: not is_mounted(mounted.path))
    assert os.read(fd, 4) == b"PAR1"
    os.close(fd)
    assert mounted.process.wait(20) == 0


def test_mounting_over_a_dead_mount_recovers_it(mount, optimized, wide):
    optimized.kill()
    assert "has died" in refusal("status", optimized.path)
    subprocess.run([COLFS, "mount", optimized.source, f"{optimized.path}/", "--daemon"], check=True)
    try:
        assert tables.scramble(optimized / "t/a.parquet") == wide.read_bytes()
        assert optimized.status()["files_optimized"] == 1
    finally:
        colfs("umount", optimized.path)
    assert not is_mounted(optimized.path)


def test_the_mount_may_cover_its_source(mount, source, wide, hot):
    original = wide.read_bytes()
    mounted = mount(at=source, probe=True)
    assert os.listdir(source) == ["t"]
    assert mounted.teach("t", [(hot, 1)], "--force")["files_optimized"] == 1
    (source / "t/new").write_text("new")
    assert tables.scramble(wide) == original
    assert report("verify", source)["ok"] == 1
    mounted.unmount()
    assert ((source / "t/new").read_text(), report("verify", source)["ok"]) == ("new", 1)


def test_bad_arguments_get_one_line_with_a_remedy(mount, source, tmp_path):
    at, missing, file = tmp_path / "at", tmp_path / "missing", tmp_path / "file"
    at.mkdir()
    file.write_text("{}")
    (source / "inner").mkdir()
    cases = {
        ("mount", missing, at): "cannot find SRC",
        ("mount", source, missing, "--daemon"): "cannot find MNT",
        ("mount", file, at): "not a directory",
        ("mount", source, source / "inner"): "MNT is inside SRC",
        ("mount", source, at, "--store", at / "store"): "--store is under MNT",
        ("mount", source, at, "--store", missing / "store"): "the parent of --store",
        ("mount", source, at, "--store", tmp_path): "not colfs's",
        ("mount", source, at, "--log", missing / "log"): "another --log",
        ("mount", source, at, "--budget", "20"): "such as 20%",
        ("mount", source, at, "--budget", "-1%"): "such as 20%",
        ("mount", source, at, "--settle", "soon"): "with its unit",
        ("mount", source, at, "--lifetime", "0s"): "above zero",
        ("mount", source, at, "--seek-model", "ssd"): "power, linear, hdd",
        ("mount", source, at, "--seek-model", file): "not a seek model",
        ("mount", source, at, "-o", "ro,fast"): "no such mount option",
        ("mount", source): "<MNT>",
        ("status", at): "not a colfs mount",
        ("umount", missing): "cannot find",
        ("verify", at): "there is no store",
        ("probe", missing): "cannot open",
        ("probe", "/dev/shm"): "page cache cannot be bypassed",
        ("gen", at, "--columns", "0"): "above 0",
        ("demo", missing): "cannot write",
    }
    for arguments, expected in cases.items():
        line = refusal(*arguments, timeout=20)
        assert expected in line and "; " in line, line

    mounted = mount()
    assert "locked by another colfs mount" in refusal("mount", source, at, "--daemon")
    assert "already mounted" in refusal("mount", at, mounted.path)


@as_root
def test_a_missing_device_or_helper_is_named(source, tmp_path):
    (tmp_path / "at").mkdir()
    binary = shutil.copy(COLFS, tmp_path)
    os.chown(source, 4242, 4242)

    def without(setup, user=""):
        script = (
            f"mount -t tmpfs none /dev && {setup} && {user} {binary} mount {source} {tmp_path}/at"
        )
        result = subprocess.run(
            ["unshare", "-m", "sh", "-c", script], capture_output=True, timeout=20
        )
        [line] = result.stderr.decode().splitlines()
        return line

    assert "modprobe fuse" in without("true")
    helper = os.path.dirname(os.path.realpath(shutil.which("fusermount3")))
    setpriv = shutil.which("setpriv")
    hide = f"mknod -m 666 /dev/fuse c 10 229 && cp {setpriv} /dev && mount -t tmpfs none {helper}"
    assert "fuse3 package" in without(hide, "/dev/setpriv --reuid=4242 --regid=4242 --clear-groups")


def test_gen_writes_a_table_that_plan_and_readers_accept(tmp_path):
    made = report(
        "gen", tmp_path, "--columns=50", "--files=2", "--row-groups=3", "--chunk-size=2KiB"
    )
    metadata = pq.read_metadata(tmp_path / "table/part-00001.parquet")
    assert (made["files"], metadata.num_columns, metadata.num_row_groups) == (2, 50, 3)
    assert pq.read_table(made["table"]).num_rows == 2 * metadata.num_rows
    plan = report(
        "plan", "--schema", made["schema"], "--workload", made["workload"], "--iterations=500"
    )
    assert plan["cost"] < plan["initial_cost"]
    assert "exists" in refusal("gen", tmp_path)


def test_the_demo_tells_its_story_and_cleans_up(tmp_path):
    story = colfs("demo", tmp_path).stdout
    assert "EMULATED hard disk" in story
    assert "Their answers are the same, and 3 files have layouts" in story
    assert "own disk" in story.splitlines()[-1]
    raw, after = map(int, re.findall(r"(?:without colfs|mounted, after) +(\d+)", story))
    assert after < raw / 3, "requests to the disk"
    assert os.listdir(tmp_path) == []


def test_names_cannot_steer_the_terminal(mount, source):
    path = tables.write(source / "t\x1b[2J\n/a", columns=3)
    mounted = mount("--observe")
    tables.query(mounted / path.relative_to(source), ["c001"], path)
    for command in ("status", "patterns"):
        assert "t\\u{1b}[2J\\n" in colfs(command, mounted.path).stdout

"""The mount behaves like the directory beneath it. These are the examples of docs/semantics.md."""

import ctypes
import errno
import fcntl
import mmap
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tables
from harness import (
    EXCHANGE,
    NOREPLACE,
    as_root,
    colfs,
    kernel_mount,
    refusal,
    rename,
    tracing,
    wait_until,
)


@pytest.fixture
def mounted(mount, mode):
    return mount(*mode)


def test_links_and_rename_flags(mounted, source):
    a, b = mounted / "a", mounted / "b"
    a.write_text("A")
    b.write_text("B")
    os.link(a, mounted / "hard")
    os.symlink("../nowhere", mounted / "soft")
    assert a.samefile(mounted / "hard") and a.stat().st_nlink == 2
    assert os.readlink(source / "soft") == os.readlink(mounted / "soft") == "../nowhere"
    assert (rename(a, b, NOREPLACE), rename(a, b, EXCHANGE)) == (errno.EEXIST, 0)
    b.unlink()
    assert (a.read_text(), (mounted / "hard").read_text()) == ("B", "A")


def test_of_racing_links_to_one_name_exactly_one_wins(mounted):
    def commit(number):
        (mounted / f"draft{number}").write_text(str(number))
        try:
            os.link(mounted / f"draft{number}", mounted / "commit")
            return [str(number)]
        except FileExistsError:
            return []

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(commit, range(8)), []) == [(mounted / "commit").read_text()]


@pytest.mark.parametrize("call", ["lockf", "flock"])
def test_locks_exclude_other_processes(call, mounted):
    attempt = (
        f"import fcntl, sys; fcntl.{call}(open(sys.argv[1], 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    )
    command = [sys.executable, "-c", attempt, mounted / "f"]
    with open(mounted / "f", "w") as file:
        getattr(fcntl, call)(file, fcntl.LOCK_EX)
        assert b"BlockingIOError" in subprocess.run(command, capture_output=True).stderr
    subprocess.run(command, check=True)


def test_attributes_xattrs_holes_and_statfs(mounted, source):
    with open(mounted / "f", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, 1 << 20)
        os.pwrite(file.fileno(), b"x", 8 << 20)
        os.fsync(file.fileno())
        assert os.lseek(file.fileno(), 4 << 20, os.SEEK_DATA) == 8 << 20
    os.setxattr(mounted / "f", "user.a", b"\0value")
    assert os.getxattr(source / "f", "user.a") == os.getxattr(mounted / "f", "user.a") == b"\0value"
    os.removexattr(mounted / "f", "user.a")
    assert "user.a" not in os.listxattr(mounted / "f")
    os.utime(mounted / "f", ns=(-1_500_000_001, 4_000_000_000_123_456_789))
    for field in ("st_atime_ns", "st_mtime_ns", "st_blocks", "st_size", "st_mode"):
        assert getattr(os.stat(mounted / "f"), field) == getattr(os.stat(source / "f"), field)
    assert os.stat(source / "f").st_atime_ns == -1_500_000_001
    assert os.statvfs(mounted.path).f_blocks == os.statvfs(source).f_blocks


def test_appends_land_at_the_end_whoever_moved_it(mounted, source):
    with open(mounted / "log", "ab", buffering=0) as ours, open(source / "log", "ab", 0) as theirs:
        for file, text in [(ours, b"1"), (theirs, b"22"), (ours, b"3")]:
            file.write(text)
    assert (mounted / "log").read_bytes() == b"1223"


def test_mappings_are_right_just_after_a_write(mounted, source):
    with open(mounted / "f", "w+b", buffering=0) as file:
        file.write(b"a" * 10_000)
        with mmap.mmap(file.fileno(), 0) as shared:
            assert shared[:] == b"a" * 10_000
            os.pwrite(file.fileno(), b"bb", 5000)
            shared[1:3] = b"cc"
            with mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE) as private:
                assert private[:4] + private[4999:5003] == b"accaabba"
                private[0:1] = b"z"
            assert os.pread(file.fileno(), 4, 0) == b"acca"
    assert (source / "f").read_bytes()[:4] == b"acca"


def test_open_files_outlive_their_names(mounted, source):
    for remover in (mounted.path, source):
        with open(mounted / "f", "w+b", buffering=0) as file:
            (remover / "f").unlink()
            time.sleep(2.5 if remover == source else 0)  # until no recent descriptor is left
            file.write(b"still here")
            os.ftruncate(file.fileno(), 5)
            os.fchmod(file.fileno(), 0o600)
            assert (os.pread(file.fileno(), 99, 0), os.fstat(file.fileno()).st_nlink) == (
                b"still",
                0,
            )
    assert os.listdir(mounted.path) == []


def test_inode_numbers_are_stable_and_never_reused(mount, source):
    mounted, numbers = mount(), set()
    for _ in range(50):
        (source / "f").write_text("x")
        numbers.add((mounted / "f").stat().st_ino)
        (mounted / "f").unlink()
    assert len(numbers) == 50
    (mounted / "d").mkdir()
    [entry] = os.scandir(mounted.path)
    mounted.unmount()
    assert entry.inode() == (mount() / "d").stat().st_ino


def test_huge_directories_and_odd_names(mount, source):
    expected = {b"\xff\xfe", b"new\nline", b"n" * 255, *(b"%d" % i for i in range(20_000))}
    for name in expected:
        os.close(os.open(bytes(source) + b"/" + name, os.O_CREAT))
    mounted = mount()
    held = os.open(mounted / "0", os.O_PATH)
    assert sorted(os.listdir(bytes(mounted.path))) == sorted(expected)
    assert all(entry.stat().st_size == 0 for entry in os.scandir(mounted.path))
    assert os.fstat(held).st_nlink == 1
    os.close(held)
    assert len(os.listdir(f"/proc/{mounted.process.pid}/fd")) < 600


def test_the_store_is_hidden_and_cannot_be_replaced(mount, source):
    mounted = mount()
    (mounted / "d").mkdir()
    assert os.listdir(mounted.path) == ["d"] and not (mounted / ".colfs").exists()
    store = mounted / ".colfs"
    for attempt in (store.mkdir, store.rmdir, store.touch, lambda: (mounted / "d").rename(store)):
        with pytest.raises(OSError):
            attempt()
    assert (source / ".colfs/colfs.lock").exists()


def test_the_page_cache_mode_learns_and_serves_layouts(mount, wide, hot):
    mounted = mount("--page-cache")
    expected = tables.query(wide, hot, wide)
    assert tables.query(mounted / "t/a.parquet", hot, wide) == expected
    assert mounted.patterns() and all(pattern >= set(hot) for pattern in mounted.patterns())
    mounted.optimize("--force")
    mounted.evict()
    assert tables.query(mounted / "t/a.parquet", hot, wide) == expected
    assert mounted.counter("bytes_from_layouts") >= sum(map(len, expected))


@as_root
def test_a_read_only_source_works_with_a_store_elsewhere(mount, source, wide, hot, tmp_path):
    frozen = tmp_path / "frozen"
    frozen.mkdir()
    subprocess.run(["mount", "--bind", "-o", "ro", source, frozen], check=True)
    try:
        assert "--store" in colfs("mount", frozen, source, check=False).stderr
        mounted = mount("--store", tmp_path / "store", source=frozen, probe=True)
        wait_until(lambda: mounted.status()["seek_model"])
        assert mounted.teach("t", [(hot, 1)], "--force")["files_optimized"] == 1
        assert tables.scramble(mounted / "t/a.parquet") == wide.read_bytes()
        with pytest.raises(OSError, match="Read-only"):
            (mounted / "new").touch()
    finally:
        subprocess.run(["umount", "--lazy", frozen], check=True)


@pytest.mark.parametrize("mode_of_open", ["rb", "r+b"])
def test_sendfile_on_an_old_handle_follows_a_change_behind_the_mount(mode_of_open, mounted, source):
    (source / "f").write_bytes(b"a" * 9000)

    def sent():
        with open(os.memfd_create("copy"), "rb") as copy:
            return os.pread(copy.fileno(), os.sendfile(copy.fileno(), held.fileno(), 0, 9000), 0)

    with open(mounted / "f", mode_of_open) as held:
        # The cache is the file's, whichever handle filled it.
        with open(mounted / "f", "rb") as other, open(os.devnull, "wb") as null:
            os.sendfile(null.fileno(), other.fileno(), 0, 9000)
        for letter in (b"a", b"b", b"c"):
            with open(source / "f", "r+b") as file:
                file.write(letter * 9000)
            wait_until(lambda letter=letter: sent() == letter * 9000, seconds=10)


@as_root
def test_truncating_at_open_clears_set_user_id_for_others(mount, source):
    (source / "f").write_text("program")
    (source / "f").chmod(0o4777)
    subprocess.run(["sh", "-c", f": >{mount('--allow-other') / 'f'}"], user=4101, check=True)
    assert ((source / "f").stat().st_mode & 0o7777, (source / "f").read_text()) == (0o777, "")


def test_a_refused_truncation_leaves_a_running_program_whole(mounted, source):
    program = shutil.copy(shutil.which("sleep"), mounted.path)
    original = (source / "sleep").read_bytes()
    with subprocess.Popen([program, "60"]) as running:
        try:
            for access in (os.O_RDONLY, os.O_WRONLY, os.O_RDWR):
                with pytest.raises(OSError, match="Text file busy"):
                    os.open(program, access | os.O_TRUNC)
                assert (source / "sleep").read_bytes() == original
        finally:
            running.kill()


def test_a_read_only_open_truncates_a_file_that_others_only_read(mounted, source):
    (source / "plain").write_bytes(b"old")
    with open(mounted / "plain", "rb"):
        os.close(os.open(mounted / "plain", os.O_RDONLY | os.O_TRUNC))
    assert (source / "plain").read_bytes() == b""


@as_root
def test_unmounting_syncs_what_was_written_or_says_that_it_could_not(mount):
    mounted = mount()
    (mounted / "f").write_text("x")
    with tracing(mounted.process.pid, "-f", "-e", "trace=syncfs", "-e", "inject=syncfs:error=EIO"):
        assert "was not synced" in refusal("umount", mounted.path)


def test_it_gives_no_handles_for_nfs_to_export(mount, passthrough):
    """The fixture stands for a kernel that can be told so."""
    handle, libc = (ctypes.c_int * 40)(128), ctypes.CDLL(None, use_errno=True)
    mount_id = ctypes.byref(ctypes.c_int())
    assert libc.name_to_handle_at(-100, bytes(mount().path), handle, mount_id, 0) == -1
    assert ctypes.get_errno() == errno.EOPNOTSUPP


@as_root
def test_unmounting_under_a_bind_mount_frees_the_store_and_keeps_it_served(
    mount, optimized, wide, tmp_path
):
    (tmp_path / "volume").mkdir()
    with kernel_mount(tmp_path / "volume", "--bind", optimized.path) as volume:
        assert "bind mount" in colfs("umount", optimized.path, timeout=60).stderr
        assert "in place" in refusal("mount", optimized.source, optimized.path, "--in-place")
        again = mount()
        assert again.status()["files_optimized"] == 1
        assert tables.scramble(volume / "t/a.parquet") == wide.read_bytes()
        assert "unmounted" in refusal("optimize", volume)
    assert optimized.process.wait(30) == 0 and (again / "t").exists()


@as_root
def test_a_daemon_that_reorders_in_place_keeps_its_store_under_a_bind_mount(mount, tmp_path):
    mounted = mount("--in-place")
    (tmp_path / "volume").mkdir()
    with kernel_mount(tmp_path / "volume", "--bind", mounted.path):
        assert "unmount that too" in refusal("umount", mounted.path, timeout=60)
    assert mounted.process.wait(30) == 0

"""Sources that are not one ext4 filesystem, and daemons with fewer rights."""

import os
import shutil
import subprocess

import pytest

import tables
from harness import as_root, colfs, evict, kernel_mount, refusal, wait_until
from tables import names

pytestmark = as_root
WITHOUT_CAPABILITIES = ["setpriv", "--bounding-set=-dac_override,-fowner,-lease"]


def test_other_users_get_in_where_the_source_has_no_acls(mount, source, tmp_path):
    with kernel_mount(source, "-t", "ramfs", "-o", "mode=755", "none"):
        (source / "public").write_text("public")
        (source / "private").write_text("private")
        (source / "private").chmod(0o640)
        mounted = mount("--allow-other", "--store", tmp_path / "store")
        command = ["cat", mounted / "public", mounted / "private"]
        result = subprocess.run(command, user=4101, group=4101, capture_output=True, text=True)
        mounted.unmount()
    assert result.stdout == "public" and "private: Permission denied" in result.stderr


@pytest.mark.parametrize("source", ["overlay", "fuse", "direct_fuse"], indirect=True)
def test_cached_reads_are_not_prefetched_again(mount, wide, hot):
    mounted, expected = mount("--observe"), tables.query(wide, hot, wide)
    # Every open of a file on FUSE empties its cache.
    with open(mounted / "t/a.parquet", "rb") as file:
        wide.read_bytes()
        ranges = [group[column] for group in tables.chunks(wide) for column in hot]
        assert [os.pread(file.fileno(), size, at) for at, size in ranges] == expected
    assert (mounted.counter("sweeps"), mounted.counter("bytes_prefetched")) == (0, 0)


def test_root_without_capabilities_reads_other_users_files_from_layouts(mount, wide, hot):
    os.chown(wide, 4101, 4101)
    expected, mounted = tables.query(wide, hot, wide), mount(prefix=WITHOUT_CAPABILITIES)
    assert mounted.teach("t", [(hot, 1)], "--force")["files_optimized"] == 1
    mounted.evict()
    assert tables.query(mounted / "t/a.parquet", hot, wide) == expected
    assert mounted.counter("bytes_from_layouts") >= sum(map(len, expected))


def test_where_the_cache_is_hidden_a_slow_read_starts_a_prefetch(disk, mount, hot, tmp_path):
    with disk.fast():
        file = tables.write(disk.path / "src/t/a")
    os.chown(file, 4101, 4101)
    flags = ["--observe", "--store", tmp_path / "store"]
    mounted = mount(*flags, source=disk.path / "src", prefix=WITHOUT_CAPABILITIES)
    mounted.teach("t", [(hot, 100)])
    tables.chunks(file)
    evict(file.parent)
    read = sum(map(len, tables.query(mounted / "t/a", hot, file)))
    assert mounted.counter("bytes_prefetch_used") > read / 2


def test_a_disk_beneath_memory_has_its_own_model_and_gets_layouts(disk, mount, source, hot):
    with disk.fast():
        tables.write(disk.path / "t/a")
    with kernel_mount(source, "-t", "tmpfs", "none"):
        (source / "cold").mkdir()
        tables.write(source / "u/a")
        with kernel_mount(source / "cold", "--bind", disk.path):
            mounted = mount("--metrics=0", probe=True)
            assert mounted.teach("cold/t", [(hot, 100)])["files_optimized"] == 1
            top, nested = mounted.status()["devices"]
            assert (top["model"], nested["role"], nested["path"]) == (None, "nested", "cold")
            assert nested["model"]["backward_ms"] > 3 and "page cache" in top["probe_error"]
            assert f"{nested['kernel']['name']}, at cold: " in colfs("status", mounted.path).stdout
            mounted.unmount()

            mounted = mount(probe=True)
            saved = mounted.optimize()["devices"][1]["model"]
            assert saved["backward_ms"] == pytest.approx(nested["model"]["backward_ms"])
            mounted.unmount()


def test_forcing_a_build_gives_the_mount_no_model(mount, source, hot):
    with kernel_mount(source, "-t", "tmpfs", "none"):
        tables.write(source / "t/a")
        mounted = mount("--settle=0s", probe=True)
        assert "--seek-model" in refusal("optimize", mounted.path)
        status = mounted.teach("t", [(hot, 1)], "--force")
        assert (status["files_optimized"], status["seek_model"]) == (1, None)
        later = tables.write(source / "u/a")
        wait_until(
            lambda: [t["state"] for t in mounted.status()["tables"]][1:] == ["no_model"],
            meanwhile=lambda: tables.query(mounted / "u/a", hot, later),
        )
        assert len(mounted.layouts()) == 1
        mounted.unmount()


@pytest.mark.parametrize("source", ["xfs"], indirect=True)
def test_a_copy_shares_blocks_unless_it_is_of_a_replacement(mount, source, wide):
    original, mounted = wide.read_bytes(), mount("--in-place", "--settle=1h")

    def copy(name):
        free = shutil.disk_usage(source).free
        with open(mounted / "t/a.parquet", "rb") as old, open(mounted / name, "wb") as new:
            while os.copy_file_range(old.fileno(), new.fileno(), 1 << 30):
                pass
            os.fsync(new.fileno())
        assert (source / name).read_bytes() == original
        return free - shutil.disk_usage(source).free

    assert copy("_shared") < len(original) / 10
    assert mounted.teach("t", [(names(3), 1)], "--force")["files_in_place"] == 1
    copy("_read")

"""The column cache, over an emulated object store and over bindfs taken for a network."""

import json
import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import tables
from harness import (
    COLFS,
    as_root,
    colfs,
    evict,
    get,
    rendered,
    report,
    tracing,
    wait_until,
    write_s3_model,
)
from tables import names, query

ALICE, ANALYSTS = 4101, 4200


class ObjectStore:
    """`colfs disk --device remote`, which shows `files` at `path`."""

    def __init__(self, directory):
        self.files, self.path, self.stats = (directory / n for n in ("files", "fs", "dev/stats"))
        command = [COLFS, "disk", directory, "--device=remote"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE)
        with self.process.stdout as out:
            assert out.readline()

    def counters(self):
        return json.loads(self.stats.read_text())


@pytest.fixture
def remote(tmp_path):
    remote = ObjectStore(tmp_path / "remote")
    yield remote
    remote.process.send_signal(signal.SIGCONT)
    remote.process.terminate()
    remote.process.wait(60)


def settled(path, **options):
    """Writes a file, and waits until a further change would show in its times."""
    tables.write(path, **options)
    time.sleep(0.05)
    return path


def link(mounted):
    [network] = [device["network"] for device in mounted.status()["devices"] if device["network"]]
    return network


def fetched_by(mounted, name, columns, like):
    """Checks a query's bytes, and returns how many it had fetched."""
    before = link(mounted)["bytes_fetched"]
    tables.chunks.cache_clear()
    assert query(mounted / name, columns, like) == query(like, columns, like)
    wait_until(lambda: link(mounted)["under_way"] == 0)
    return link(mounted)["bytes_fetched"] - before


def used_bytes(store):
    return sum(path.stat().st_blocks * 512 for path in store.glob("*.cache"))


def test_the_probe_finds_a_network_with_few_reads_and_no_writes(remote, cached, share, wide):
    tables.write(remote.files / "t/a.parquet")
    before = set(remote.files.rglob("*"))
    model = report("probe", remote.path)["network"]
    assert model["first_byte_ms"] >= 30 and not model["has_blocks"]
    assert remote.counters()["reads"] < 150 and set(remote.files.rglob("*")) == before

    mounted = cached(remote.path, probe=True)
    assert wait_until(lambda: mounted.status()["seek_model"])["source"]["network"]
    assert "to the first byte" in colfs("status", mounted.path).stdout
    mounted.unmount()
    reads = remote.counters()["reads"]
    mounted = cached(remote.path, probe=True)
    wait_until(lambda: link(mounted)["model"])
    assert remote.counters()["reads"] == reads, "the model was saved"


def test_a_local_filesystem_behind_fuse_is_not_taken_for_a_network(share, wide, cached, hot):
    mounted = cached(share, "--settle=0s", probe=True)
    wait_until(lambda: mounted.status()["seek_model"])
    assert query(mounted / "t/a.parquet", hot, wide) == query(wide, hot, wide)
    assert not mounted.status()["devices"][0]["network"] and not used_bytes(mounted.store)


def test_status_asks_for_a_local_store_only_where_that_gives_a_cache(share, wide, mount, tmp_path):
    s3 = write_s3_model(tmp_path / "s3.json")
    local = "--store", tmp_path / "store"
    for model, flags, is_asked in [(s3, (), True), ("hdd", (), False), (s3, local, False)]:
        mounted = mount("--seek-model", model, *flags, source=share)
        assert ("a local --store" in colfs("status", mounted.path).stdout) == is_asked
        mounted.unmount()


@pytest.mark.parametrize("reader", ["pyarrow", "pyarrow-orc", "polars"])
def test_a_repeated_query_fetches_nothing(remote, cached, engine, hot, reader):
    is_orc = reader.endswith("orc")
    name = "t/a.orc" if is_orc else "t/a.parquet"
    (tables.write_orc if is_orc else tables.write)(remote.files / name)
    expected = engine(reader)([str(remote.files / name)], hot)
    mounted = cached(remote.path, "--budget=100%")
    for _ in range(2):
        before = remote.counters()["reads"]
        assert engine(reader)([str(mounted / name)], hot).equals(expected)
        wait_until(lambda: link(mounted)["under_way"] == 0)
        evict(mounted.store)
    assert remote.counters()["reads"] == before > 0
    assert (mounted.table()["state"], mounted.table()["cache"]["files"]) == ("cached", 1)


def test_misses_are_fetched_side_by_side_and_little_else_is(remote, cached):
    original = settled(remote.files / "t/a.parquet", columns=12, row_groups=8, rows=64_000)
    mounted, wanted = cached(remote.path, "--budget=50%"), 2 * 8 * 8 * 64_000
    assert wanted < fetched_by(mounted, "t/a.parquet", names(2, 9), original) < 1.1 * wanted
    counters = remote.counters()
    assert counters["read_bytes"] == link(mounted)["bytes_fetched"]
    assert counters["busy_s"] < 0.030 * counters["reads"] * 2 / 3


def test_a_pass_that_takes_one_chunk_at_a_time_is_fetched_side_by_side(remote, cached):
    original = settled(remote.files / "t/a.parquet", columns=60, row_groups=1, rows=32_000)
    mounted, columns = cached(remote.path, "--budget=100%"), names(*range(60))
    with open(mounted / "t/a.parquet", "rb", buffering=0) as file:
        os.pread(file.fileno(), 8, original.stat().st_size - 8)
        for offset, size in map(tables.chunks(original)[0].get, columns[:20]):
            os.pread(file.fileno(), size, offset)
        wait_until(lambda: link(mounted)["bytes_fetched"] > 25 * size, seconds=10)


def many_files(source, count):
    """The names of small files, in another order than a listing gives."""
    for number in range(count):
        tables.write(source / f"t/{number}.parquet", columns=20, row_groups=1, seed=number)
    time.sleep(0.05)
    return [f"t/{number * 7 % count}.parquet" for number in range(count)]


def test_a_querys_next_files_are_fetched_before_it_opens_them(share, source, cached):
    files, mounted = many_files(source, 24), cached(share, "--budget=100%")

    def read(name, columns):
        like = source / name
        assert query(mounted / name, columns, like) == query(like, columns, like)

    for name in files:
        read(name, names(1))
    before = link(mounted)["bytes_fetched"]
    for name in files[:12]:
        read(name, names(5, 9))
    # Twelve files were read, and up to half as many again are guessed.
    per_file = 2 * 32_000
    wait_until(lambda: link(mounted)["bytes_fetched"] - before > 14 * per_file)
    wait_until(lambda: link(mounted)["under_way"] == 0)
    assert link(mounted)["bytes_fetched"] - before < 18 * (per_file + 4 * 4096)
    wait_until(lambda: mounted.counter("device_bytes") >= link(mounted)["bytes_fetched"])

    other = tables.write(source / "other", columns=20, row_groups=1, seed=99)
    other.rename(source / files[12])
    time.sleep(0.05)
    for name in files[12:]:
        read(name, names(5, 9))


def test_a_scan_of_cached_files_opens_no_other(share, source, cached):
    files, mounted = many_files(source, 12), cached(share, "--budget=100%")
    for name in files:
        query(mounted / name, names(1), source / name)
    with tracing(mounted.process.pid, "-f", "-y", "-e", "trace=/^open") as calls:
        for name in files[:6]:
            query(mounted / name, names(1), source / name)
        time.sleep(0.2)
    assert {name for name in files if any(name in call for call in calls)} == set(files[:6])


def test_sidecars_are_cached_and_copies_and_other_files_are_not(share, source, wide, cached):
    tables.write_crc(wide)
    (source / "t/notes.csv").write_bytes(os.urandom(300_000))
    settled(source / "t/b.parquet")
    mounted = cached(share, "--budget=100MB")
    copy = subprocess.check_output(
        ["dd", f"if={mounted / 't/b.parquet'}", "bs=128k", "status=none"]
    )
    assert copy == (source / "t/b.parquet").read_bytes()
    assert tables.scramble(mounted / "t/notes.csv") == (source / "t/notes.csv").read_bytes()
    assert mounted.status()["cache"]["files"] == 0
    for _ in range(2):
        before = link(mounted)["requests"]
        for name in ("t/a.parquet", "t/.a.parquet.crc"):
            assert tables.scramble(mounted / name) == (source / name).read_bytes()
    assert (link(mounted)["requests"], mounted.status()["cache"]["files"]) == (before, 2)


def test_a_copy_from_a_source_of_blocks_is_fetched_side_by_side_and_not_kept(remote, cached):
    (remote.files / "rows.csv").write_bytes(data := os.urandom(12 << 20))
    mounted = cached(remote.path, like_rclone=True)
    time.sleep(0.05)
    with open(mounted / "rows.csv", "rb", buffering=0) as file:
        assert b"".join(iter(lambda: file.read(128 << 10), b"")) == data
    counters = remote.counters()
    assert counters["busy_s"] < 0.030 * counters["reads"] * 2 / 3
    assert counters["read_bytes"] < 1.1 * len(data) and not used_bytes(mounted.store)


def test_the_store_keeps_to_its_size_and_gives_up_the_coldest(share, source, cached, hot):
    original, budget = settled(source / "t/a.parquet"), 2 << 20
    mounted = cached(share, f"--budget={budget}")
    for _ in range(5):
        fetched_by(mounted, "t/a.parquet", hot, original)
    fetched_by(mounted, "t/a.parquet", names(*range(120)), original)
    assert 0.9 * budget < mounted.status()["store_bytes"] <= budget
    assert used_bytes(mounted.store) <= budget + 4096
    time.sleep(0.6)  # until what the store turned down has left memory
    assert fetched_by(mounted, "t/a.parquet", hot, original) == 0

    for _ in range(3):
        fetched_by(mounted, "t/a.parquet", names(90, 100), original)
    time.sleep(0.6)
    assert fetched_by(mounted, "t/a.parquet", [*hot, *names(90, 100)], original) == 0
    colfs("drop", mounted.path, "t")
    assert used_bytes(mounted.store) == 0


@pytest.mark.parametrize("share", ["--ctime-from-mtime"], indirect=True)
def test_the_cache_outlasts_a_remount_and_new_inode_numbers(share, source, cached, hot):
    original = settled(source / "t/a.parquet")
    mounted = cached(share)
    assert fetched_by(mounted, "t/a.parquet", hot, original) > 500_000
    mounted.unmount()
    mounted = cached(share)
    assert fetched_by(mounted, "t/a.parquet", hot, original) == 0
    mounted.unmount()

    shutil.copy2(original, source / "copy").rename(original)
    mounted = cached(share)
    time.sleep(0.05)
    assert fetched_by(mounted, "t/a.parquet", hot, original) <= 4 * 4096, "a few pages are compared"
    assert fetched_by(mounted, "t/a.parquet", hot, original) == 0

    other = tables.write(source / "other", seed=1)
    shutil.copystat(original, other)
    other.rename(original)
    assert fetched_by(mounted, "t/a.parquet", hot, original) > 500_000


@pytest.mark.parametrize("rclone", [False, True])
def test_a_handle_keeps_its_file_when_another_takes_the_name(share, source, cached, hot, rclone):
    original = settled(source / "t/a.parquet")
    mounted, old = cached(share, "--budget=100%", like_rclone=rclone), original.read_bytes()
    with open(mounted / "t/a.parquet", "rb", buffering=0) as file:
        tables.write(source / "new", seed=1).rename(original)
        assert os.pread(file.fileno(), 900_000, 5000) == old[5000:905_000]
        time.sleep(0.05)
        fetched_by(mounted, "t/a.parquet", hot, original)


def test_deleted_files_do_not_add_to_a_budget_that_is_a_share(share, source, cached, hot):
    mounted = cached(share, "--settle=0s")
    for name in "abc":
        for old in source.glob("t/*"):
            old.unlink()
        original = settled(source / f"t/{name}.parquet")
        fetched_by(mounted, f"t/{name}.parquet", names(*range(120)), original)
    wait_until(lambda: mounted.status()["cache"]["files"] == 1)
    wait_until(lambda: mounted.status()["store_bytes"] <= 0.2 * original.stat().st_size)


@pytest.mark.parametrize("where", ["behind", "through"])
@pytest.mark.parametrize("how", ["renamed over", "overwritten"])
def test_a_change_is_seen_even_with_the_same_size_and_mtime(share, source, cached, hot, where, how):
    original = settled(source / "t/a.parquet")
    mounted, stat = cached(share, "--budget=100%"), original.stat()
    root = source if where == "behind" else mounted.path
    for seed in (1, 2):
        fetched_by(mounted, "t/a.parquet", hot, original)
        held = open(mounted / "t/a.parquet", "rb", buffering=0)
        offset, size = tables.chunks(original)[1][hot[1]]
        old = os.pread(held.fileno(), size, offset)
        written = tables.write(root / ("t/a.parquet" if how == "overwritten" else "new"), seed=seed)
        os.utime(written, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        written.rename(root / "t/a.parquet")
        time.sleep(0.05)
        assert (share / "t/a.parquet").stat().st_size == stat.st_size
        new = original.read_bytes()[offset : offset + size]
        with held:
            if how == "overwritten":
                assert os.pread(held.fileno(), size, offset) == new != old
        assert fetched_by(mounted, "t/a.parquet", hot, original) > 500_000
    (root / "t/a.parquet").unlink()
    assert not (mounted / "t/a.parquet").exists()


def test_a_new_partition_is_warmed_with_the_hot_columns(share, source, cached, hot):
    old = settled(source / "t/day=9/a.parquet")
    mounted = cached(share, "--settle=0s", "--budget=50%")
    fetched_by(mounted, "t/day=9/a.parquet", hot, old)
    wait_until(lambda: "watching for new files" in mounted.log.read_text())
    before = link(mounted)["bytes_fetched"]
    new = tables.write(source / "_new/a.parquet", seed=1).parent.rename(source / "t/day=10")
    wait_until(lambda: "warmed a new file" in mounted.log.read_text())
    assert link(mounted)["bytes_fetched"] - before < 0.1 * old.stat().st_size
    assert fetched_by(mounted, "t/day=10/a.parquet", hot, new / "a.parquet") == 0


def test_a_network_under_a_local_source_gets_the_cache_and_the_rest_gets_layouts(
    remote, cached, hot, tmp_path
):
    far, near = settled(remote.files / "t/a.parquet"), settled(tmp_path / "remote/u/a.parquet")
    mounted = cached(tmp_path / "remote", "--include=fs", "--include=u", probe=True)
    assert (mounted / "fs").is_dir()
    assert fetched_by(mounted, "fs/t/a.parquet", hot, far) > 0
    assert fetched_by(mounted, "u/a.parquet", hot, near) == 0
    wait_until(lambda: link(mounted)["model"])
    assert fetched_by(mounted, "fs/t/a.parquet", hot, far) == 0
    optimized = mounted.optimize("u", "fs/t", "--force")["tables"]
    held = {
        table["table"]: (table["files_optimized"], table["cache"]["files"]) for table in optimized
    }
    assert held == {"fs/t": (0, 1), "u": (1, 0)}


def test_optimize_fills_the_cache_from_given_patterns_within_the_rate(share, source, cached, hot):
    files = [settled(source / f"t/{name}.parquet") for name in "ab"]
    mounted, started = cached(share, "--build-rate=1MB"), time.monotonic()
    assert mounted.teach("t", [(hot, 10)])["cache"]["files"] == 2
    assert time.monotonic() - started >= link(mounted)["bytes_fetched"] / 1e6 - 0.6
    assert [fetched_by(mounted, f"t/{file.name}", hot, file) for file in files] == [0, 0]


def test_reads_and_idle_time_ask_the_source_for_little(share, source, cached, hot):
    for day in range(20):
        original = settled(source / f"t/day={day}/a.parquet", columns=120, rows=200)
    mounted = cached(share, "--budget=100%")
    for _ in range(4):
        fetched_by(mounted, "t/day=19/a.parquet", hot, original)
    wait_until(lambda: "watching for new files" in mounted.log.read_text())
    with open(mounted / "t/day=19/a.parquet", "rb", buffering=0) as file:
        offset, size = tables.chunks(original)[0][hot[0]]
        os.pread(file.fileno(), size, offset)
        with tracing(mounted.process.pid, "-f", "-y") as calls:
            started = time.monotonic()
            for _ in range(100):
                os.pread(file.fileno(), size, offset)
            time.sleep(2)
    free = "AT_STATX_DONT_SYNC", "close("
    asked = [c for c in calls if str(share) in c and not any(word in c for word in free)]
    assert len(calls) > 100 and len(asked) <= time.monotonic() - started, asked


def test_a_source_that_hangs_stalls_only_the_reads_that_need_it(remote, cached, hot):
    original = settled(remote.files / "t/a.parquet")
    mounted = cached(remote.path, "--budget=100%")
    fetched_by(mounted, "t/a.parquet", hot, original)
    [*_, group], whole = tables.chunks(original), original.read_bytes()
    with open(mounted / "t/a.parquet", "rb", buffering=0) as file, ThreadPoolExecutor(70) as pool:

        def is_right(column):
            offset, size = group[column]
            return os.pread(file.fileno(), size, offset) == whole[offset : offset + size]

        assert is_right(hot[0])
        remote.process.send_signal(signal.SIGSTOP)
        try:
            cold = [pool.submit(is_right, name) for name in names(*range(5, 39), *range(42, 76))]
            wait_until(lambda: link(mounted)["under_way"] >= 16)
            assert all(pool.submit(is_right, column).result(20) for column in hot)
            assert not wait(cold, timeout=0).done
        finally:
            remote.process.send_signal(signal.SIGCONT)
        assert all(read.result() for read in cold)


def test_the_sources_errors_arrive_unchanged(share, source, cached, hot):
    original = settled(source / "t/a.parquet")
    mounted = cached(share, "--budget=100%")
    fetched_by(mounted, "t/a.parquet", hot, original)
    failing = "-f", "-P", share / "t/a.parquet", "-e", "inject=pread64:error=EHOSTDOWN"
    with tracing(mounted.process.pid, *failing):
        assert fetched_by(mounted, "t/a.parquet", hot, original) == 0
        with pytest.raises(OSError, match="Host is down"):
            query(mounted / "t/a.parquet", names(60), original)
    assert link(mounted)["failures"] > 0
    assert fetched_by(mounted, "t/a.parquet", names(60), original) > 0


def test_cached_bytes_are_served_while_the_source_cannot_say_whether_they_are_current(
    share, source, cached, hot
):
    original = settled(source / "t/a.parquet")
    mounted = cached(share)
    fetched_by(mounted, "t/a.parquet", hot, original)
    (offset, size), whole = tables.chunks(original)[0][hot[0]], original.read_bytes()
    with open(mounted / "t/a.parquet", "rb", buffering=0) as file:
        os.pread(file.fileno(), size, offset)
        time.sleep(1.1)  # until the version is due to be checked
        hanging = "-f", "-P", share / "t/a.parquet", "-e", "inject=fstat:delay_enter=600s"
        with tracing(mounted.process.pid, *hanging) as calls:
            assert os.pread(file.fileno(), size, offset) == whole[offset : offset + size]
    assert any("fstat(" in call for call in calls)


@as_root
def test_users_get_what_the_source_allows_them_and_denies_root(share, source, cached, hot):
    original = settled(source / "t/a.parquet")
    for path, mode in [(original, 0o640), (original.parent, 0o770)]:
        os.chown(path, ALICE + 1, ANALYSTS)
        path.chmod(mode)
    squashed = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner"]
    mounted = cached(share, "--allow-other", prefix=squashed)
    with pytest.raises(PermissionError):
        (mounted / "t/a.parquet").read_bytes()

    def run(script, groups):
        user = {"user": ALICE, "group": ALICE, "extra_groups": groups}
        return subprocess.run(["sh", "-ec", script], cwd=mounted.path, capture_output=True, **user)

    part = "dd if=t/a.parquet bs=50000 skip=9 count=2"
    for _ in range(2):
        before = link(mounted)["requests"]
        assert run(part, [ANALYSTS]).stdout == original.read_bytes()[450_000:550_000]
    assert link(mounted)["requests"] == before and b"denied" in run(part, []).stderr
    listed = run("cd t; mkdir d; echo x > d/f; mv d/f g; rmdir d; ls; rm g", [ANALYSTS])
    assert listed.stdout.split() == [b"a.parquet", b"g"], listed.stderr


def test_top_the_page_and_the_metrics_show_what_was_fetched(share, source, cached, hot, tmp_path):
    original = settled(source / "t/a.parquet")
    mounted = cached(share, "--metrics=0")
    fetched = fetched_by(mounted, "t/a.parquet", hot, original)
    top = colfs("top", mounted.path, "--count=1", "--interval=1ms").stdout
    assert "requests/s fetched_MB/s" in top
    url, labels = f"http://{mounted.status()['metrics']}", 'role="source",device="unnamed"'
    assert f"colfs_network_fetched_bytes_total{{{labels}}} {fetched}\n" in get(f"{url}/metrics")[1]
    page = rendered(url, tmp_path / "profile")
    figures = {pair[0].text: pair[1].text for pair in page.iterfind(".//dl/div")}
    assert figures["Requests"] == str(link(mounted)["requests"]) and "Fetched" in figures


@pytest.mark.parametrize("device", ["remote", pytest.param("cloud", marks=as_root)])
def test_the_benchmark_emulates_an_object_store_and_a_cloud_volume(tmp_path, device):
    shape = ["--columns=60", "--files=1", "--row-groups=1", "--patterns=2", "--train=4"]
    variants = ["--queries=1", "--runs=1", "--variants=colfs@100%"]
    result = report("bench", tmp_path, f"--emulate={device}", *shape, *variants)
    raw, mounted = result["rows"]
    assert result["device"] == device and raw["device_s"] > raw["requests"] / 3000 > 0
    if device == "remote":
        assert mounted["store_bytes"] > 0 == mounted["requests"]

"""By default the kernel's cache serves warm files, and never shows stale bytes."""

import mmap
import os
import random
import shutil
import time

import pytest

import tables
from harness import cached_bytes, repeating, report, wait_until
from tables import names

NAME = "t/a.parquet"


def opens_cached(mounted):
    return mounted.status()["opens_cached"]


def warm_up(mounted, wide, columns):
    """Repeats a query until the kernel's cache answers it."""
    wait_until(
        lambda: opens_cached(mounted) > 2,
        meanwhile=lambda: tables.query(mounted / NAME, columns, wide),
    )


def open_cached(mounted, name):
    for _ in range(3):
        before, file = opens_cached(mounted), open(mounted / name, "rb", buffering=0)
        if opens_cached(mounted) > before:
            return file
        file.close()
    pytest.fail("it is not left to the kernel's cache")


@pytest.fixture
def plain(source):
    (source / "t").mkdir(exist_ok=True)
    (source / "t/a.csv").write_bytes(b"1234,words\n" * 400_000)
    # A file that has only just changed is served directly, since its times might not move again.
    time.sleep(0.05)
    return source / "t/a.csv"


def test_small_reads_of_a_plain_file_stay_in_the_kernel(mount, plain):
    mounted, data = mount(), plain.read_bytes()
    assert (mounted / "t/a.csv").read_bytes() == data
    reads = mounted.counter("reads")
    with open(mounted / "t/a.csv", "rb", buffering=0) as file:
        assert b"".join(file.read(16) for _ in range(1000)) == data[:16_000]
    assert mounted.counter("reads") == reads


def test_what_the_kernel_holds_is_not_held_twice(mount, plain):
    mounted = mount()
    mounted.evict()
    size = len((mounted / "t/a.csv").read_bytes())
    wait_until(lambda: cached_bytes(plain) < size / 10, seconds=20)
    assert cached_bytes(mounted / "t/a.csv") >= size


def test_a_warm_table_is_sampled_and_its_figures_are_weighed_up(mount, wide, hot):
    mounted, expected = mount("--observe"), tables.query(wide, hot, wide)
    assert tables.query(mounted / NAME, hot, wide) == expected
    assert not mounted.table()["estimated"]
    assert all(tables.query(mounted / NAME, hot, wide) == expected for _ in range(299))
    assert opens_cached(mounted) > 250
    # Each query is four visits. Those since the latest sample are not counted yet.
    [(columns, weight)] = mounted.patterns().items()
    assert columns == set(hot) and 4 * 240 <= weight <= 4 * 300
    assert mounted.table()["estimated"]


def test_every_read_is_seen_on_request(mount, wide, hot):
    mounted = mount("--observe", "--every-read")
    for _ in range(40):
        chunks = tables.query(mounted / NAME, hot, wide)
    assert (opens_cached(mounted), mounted.counter("reads")) == (0, 40 * (1 + len(chunks)))
    assert mounted.patterns() == {frozenset(hot): 40 * 4} and not mounted.table()["estimated"]


def test_a_new_query_on_a_warm_table_is_learned_unaided(mount, wide, hot):
    mounted, other = mount("--observe"), names(5, 50, 100)
    warm_up(mounted, wide, hot)
    wait_until(
        lambda: frozenset(other) in mounted.patterns(),
        meanwhile=lambda: tables.query(mounted / NAME, other, wide),
    )
    assert set(mounted.patterns()) == {frozenset(hot), frozenset(other)}


def test_a_file_that_has_gone_cold_is_served_from_its_layout_again(optimized, wide, hot):
    expected = tables.query(wide, hot, wide)
    warm_up(optimized, wide, hot)
    optimized.evict()
    before = optimized.status()
    assert tables.query(optimized / NAME, hot, wide) == expected
    copied = optimized.counter("bytes_from_layouts") - before["counters"]["bytes_from_layouts"]
    assert copied >= sum(map(len, expected)) and opens_cached(optimized) == before["opens_cached"]


def test_a_table_that_is_read_only_from_the_cache_keeps_its_layouts(mount, wide, hot):
    mounted = mount("--settle=0s", "--lifetime=2s")
    assert mounted.teach("t", [(hot, 10)], "--force")["files_optimized"] == 1
    warm_up(mounted, wide, hot)
    offset, size = tables.chunks(wide)[0][hot[0]]
    with open_cached(mounted, NAME) as file:
        for _ in range(12):
            assert len(os.pread(file.fileno(), size, offset)) == size
            time.sleep(0.5)
        assert mounted.table()["files_optimized"] == 1 and report("patterns", mounted.path)
    wait_until(lambda: mounted.table()["state"] == "cold")


@pytest.mark.parametrize("burst", [1, 50])
@pytest.mark.parametrize("writer", ["behind", "mapped behind", "through"])
def test_a_change_shows_in_the_next_read_call(writer, burst, mount, plain):
    mounted, chance, times = mount(), random.Random(0), plain.stat()
    path = mounted / "t/a.csv" if writer == "through" else plain
    with open_cached(mounted, "t/a.csv") as reader:
        for _ in range(40):
            offset, data = chance.randrange(4_000_000), chance.randbytes(8)
            for _ in range(burst):
                os.pread(reader.fileno(), 8, offset)
            with open(path, "r+b", buffering=0) as file:
                if writer == "mapped behind":
                    with mmap.mmap(file.fileno(), 0) as pages:
                        pages[offset : offset + 8] = data
                else:
                    os.pwrite(file.fileno(), data, offset)
            os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
            assert os.pread(reader.fileno(), 8, offset) == data


@pytest.mark.parametrize("flags", [[], ["--page-cache"]])
def test_a_file_that_grows_and_shrinks_is_read_to_its_new_end(flags, mount, plain):
    mounted, chance = mount(*flags), random.Random(0)
    with open(mounted / "t/a.csv", "rb") if flags else open_cached(mounted, "t/a.csv") as reader:
        for _ in range(300):
            plain.write_bytes(data := chance.randbytes(chance.randrange(20_000)))
            time.sleep(chance.choice([0, 0, 0.0002, 0.025]))
            assert [os.pread(reader.fileno(), 30_000, 0) for _ in range(5)] == [data] * 5


@pytest.mark.parametrize("through", [False, True])
def test_followers_of_a_growing_file_get_only_what_was_written(through, mount, plain):
    mounted, start = mount(), plain.stat().st_size
    with open_cached(mounted, "t/a.csv") as reader:
        ends = {}

        def follow(name):
            data = os.pread(reader.fileno(), 65_536, ends.setdefault(name, start))
            assert set(data) <= set(b"x")
            ends[name] += len(data)

        with (
            repeating(lambda: follow("one")),
            repeating(lambda: follow("other")),
            repeating(lambda: os.stat(mounted / "t/a.csv")),
            open(mounted / "t/a.csv" if through else plain, "ab", buffering=0) as writer,
        ):
            for _ in range(5000):
                writer.write(b"x" * 50)
                time.sleep(0.0001)
        assert os.pread(reader.fileno(), 1 << 20, start) == b"x" * 250_000


def test_a_change_behind_shows_beside_an_idle_writer_and_a_busy_stat(mount, plain):
    mounted, chance = mount(), random.Random(0)
    with (
        open_cached(mounted, "t/a.csv") as reader,
        open(mounted / "t/a.csv", "r+b"),
        open(plain, "r+b") as behind,
        repeating(lambda: os.stat(mounted / "t/a.csv")),
    ):
        for data in (chance.randbytes(8) for _ in range(2000)):
            os.pwrite(behind.fileno(), data, 0)
            assert os.pread(reader.fileno(), 8, 0) == data


def test_a_writer_that_stays_open_is_seen_at_each_write(mount, plain):
    mounted = mount()
    with open_cached(mounted, "t/a.csv") as reader, open(plain, "r+b") as file:
        with mmap.mmap(file.fileno(), 0) as pages:
            for number in range(200):
                pages[100] = number
                assert os.pread(reader.fileno(), 1, 100)[0] == number


def test_racing_readers_never_see_a_value_older_than_the_latest_write(mount, plain):
    mounted, written = mount(), [0]

    def write(value):
        with open(plain, "r+b", buffering=0) as file:
            file.write(value.to_bytes(8, "little") * 2)
        written[0] = value

    def read():
        with open(mounted / "t/a.csv", "rb", buffering=0) as file:
            for _ in range(30):
                least, data = written[0], os.pread(file.fileno(), 16, 0)
                assert data[:8] != data[8:] or int.from_bytes(data[:8], "little") >= least

    write(0)
    with repeating(read), repeating(read):
        for value in range(1, 200):
            write(value)
            time.sleep(0.04 if value % 10 == 0 else 0.002)
    assert opens_cached(mounted) > 0


def test_a_warm_table_that_is_rewritten_or_replaced_is_read_afresh(mount, wide, hot, tmp_path):
    mounted, like = mount("--observe"), tables.write(tmp_path / "like")
    warm_up(mounted, like, hot)
    for seed, put in [(1, shutil.copyfile), (2, os.rename)]:
        new = tables.write(tmp_path / "new", seed=seed)
        expected = tables.query(new, hot, like)
        put(new, wide)
        assert all(tables.query(mounted / NAME, hot, like) == expected for _ in range(5))

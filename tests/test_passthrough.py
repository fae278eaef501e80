"""With --passthrough the kernel serves what the daemon could not make faster."""

import json
import mmap
import os
from contextlib import ExitStack

import pytest

import tables
from harness import cached_bytes, refusal, wait_until

NAME = "t/a.parquet"


@pytest.fixture
def passing(mount, wide, hot, passthrough):
    """A mount of `wide` with a layout, on what it takes for a hard disk."""
    mounted = mount(passthrough, "--settle=0s")
    assert mounted.teach("t", [(hot, 10)], "--force")["files_optimized"] == 1
    return mounted


def passed(mounted):
    return mounted.status()["opens_passed_through"]


def open_passed(mounted, path):
    for _ in range(3):
        before, file = passed(mounted), open(path, "rb", buffering=0)
        if passed(mounted) > before:
            return file
        file.close()
    pytest.fail("it is not passed through")


def test_a_cached_file_is_left_to_the_kernel_but_for_a_sample(mount, wide, hot, passthrough):
    mounted, expected = mount(passthrough), tables.query(wide, hot, wide)
    assert all(tables.query(mounted / NAME, hot, wide) == expected for _ in range(89))
    assert passed(mounted) == 89 - 3
    assert mounted.counter("reads") == 3 * 32 * (1 + len(expected))
    assert mounted.patterns() == {frozenset(hot): 3 * 32 * 4} and mounted.table()["estimated"]


def test_a_cold_file_is_served_from_its_layout_beside_a_passed_handle(passing, wide, hot):
    expected, data = tables.query(wide, hot, wide), wide.read_bytes()
    with open_passed(passing, passing / NAME) as held:
        passing.evict()
        assert tables.query(passing / NAME, hot, wide) == expected
        assert passed(passing) == 1
        assert passing.counter("bytes_from_layouts") >= sum(map(len, expected))
        assert held.read() == data


@pytest.mark.parametrize(("seek_ms", "count"), [(0.1, 4), (5, 0)])
def test_a_cold_file_is_passed_through_only_on_a_fast_device(
    seek_ms, count, mount, wide, hot, passthrough, tmp_path
):
    model = {"request_ms": 0.05, "bytes_per_second": 1e9, "backward_ms": seek_ms}
    (tmp_path / "model").write_text(json.dumps(model | {"forward": {"points": [[1e6, seek_ms]]}}))
    mounted = mount(passthrough, "--seek-model", tmp_path / "model")
    for _ in range(5):
        mounted.evict()
        assert tables.query(mounted / NAME, hot, wide) == tables.query(wide, hot, wide)
    assert passed(mounted) == count


def test_direct_io_takes_unaligned_reads_as_without_it(mount, source, passthrough):
    (source / "_log").write_bytes(b"unaligned")
    with open(os.open(mount(passthrough) / "_log", os.O_RDONLY | os.O_DIRECT), "rb") as file:
        assert os.pread(file.fileno(), 5, 2) == b"align"


def test_advice_reaches_the_source_and_moves_no_bytes(mount, source, passthrough):
    (source / "_log").write_bytes(data := os.urandom(1 << 20))
    mounted = mount(passthrough)
    mounted.evict()
    with open_passed(mounted, mounted / "_log") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
        wait_until(lambda: cached_bytes(source / "_log") == len(data), seconds=20)
        assert file.read() == data
        with open(source / "copy", "wb") as copy:
            assert os.sendfile(copy.fileno(), file.fileno(), 0, len(data)) == len(data)
    assert (source / "copy").read_bytes() == data
    assert mounted.counter("reads") == 0


@pytest.mark.parametrize("mapped", [False, True])
def test_a_write_reaches_passed_handles_and_no_layout_hides_it(mapped, passing, wide, hot):
    like = tables.write(passing.source.parent / "like")
    offset, _ = tables.chunks(like)[0][hot[0]]
    wide.read_bytes()
    with ExitStack() as stack:
        held = stack.enter_context(open_passed(passing, passing / NAME))
        view = stack.enter_context(mmap.mmap(held.fileno(), 0, prot=mmap.PROT_READ))
        with open(passing / NAME, "r+b", buffering=0) as writer:
            if mapped:
                with mmap.mmap(writer.fileno(), 0) as pages:
                    pages[offset : offset + 7] = b"changed"
            else:
                os.pwrite(writer.fileno(), b"changed", offset)
        assert os.pread(held.fileno(), 7, offset) == view[offset : offset + 7] == b"changed"
    passing.evict()
    assert tables.query(passing / NAME, hot, like)[0].startswith(b"changed")


def test_a_reader_that_outlasts_a_writer_does_not_hold_up_a_build(mount, wide, hot, passthrough):
    mounted = mount(passthrough, "--settle=0s")
    with open(mounted / NAME, "r+b"):
        held = open_passed(mounted, mounted / NAME)
    with held:
        wait_until(lambda: mounted.teach("t", [(hot, 10)], "--force")["files_optimized"] == 1, 20)


def test_a_file_reordered_in_place_still_shows_its_original(mount, wide, hot, passthrough):
    data, mounted = wide.read_bytes(), mount("--in-place")
    assert mounted.teach("t", [(hot, 10)], "--force")["files_in_place"] == 1
    mounted.unmount()
    assert wide.read_bytes() != data
    mounted = mount(passthrough)
    with open(mounted / NAME, "rb", buffering=0) as held:
        with mmap.mmap(held.fileno(), 0, prot=mmap.PROT_READ) as view:
            assert view[:] == data == (mounted / NAME).read_bytes()
            with open(mounted / NAME, "r+b") as writer:
                writer.write(b"changed")
            assert os.pread(held.fileno(), 7, 0) == b"changed"
            assert (mounted / NAME).read_bytes() == b"changed" + data[7:]
    assert passed(mounted) == 0


def test_it_is_refused_where_it_cannot_work(source, tmp_path):
    command = ["mount", source, tmp_path, "--passthrough"]
    for other in ("--in-place", "--page-cache"):
        assert other in refusal(*command, other)
    powerless = ["setpriv", "--bounding-set=-sys_admin"] if os.geteuid() == 0 else []
    assert "only to root" in refusal(*command, prefix=powerless)

"""ORC files, with real readers and writers."""

import json
import os

import pyarrow as pa
import pyarrow.orc
import pytest

import engines
import tables
from harness import evict, swapping, wait_until
from tables import names

QUERIES = [names(0, 1, 17, 60, 119), names(5), names(30, 32, 34, 35, 118)]


@pytest.mark.parametrize("name", ["spark-orc", "spark-orc+crc", "pyarrow-orc"])
def test_patterns_are_exact_and_answers_hold_across_swaps(name, mount, source, engine):
    file = tables.write_orc(source / "t/000000_0")
    if name.endswith("+crc"):
        tables.write_crc(file)
    read = engine(name.removesuffix("+crc"))
    expected = [engines.digest(read([str(file)], columns)) for columns in QUERIES]
    assert len(set(expected)) == 3
    evict(source)
    mounted = mount("--budget=50%")

    def check():
        path = str(mounted / "t/000000_0")
        assert [engines.digest(read([path], columns)) for columns in QUERIES] == expected

    check()
    assert mounted.patterns() == {frozenset(columns): 4 for columns in QUERIES}
    with swapping(mounted):
        wait_until(lambda: mounted.table()["builds"] >= 5, meanwhile=check)
    mounted.evict()
    check()
    assert mounted.counter("bytes_from_layouts") > 0


@pytest.mark.parametrize("codec", ["none", "zlib", "snappy", "lzo", "lz4", "zstd"])
def test_nested_types_and_filters_under_every_codec(codec, mount, spark):
    mounted = mount("--budget=200%")
    path = str(mounted / "t")
    noise = [f"xxhash64(id, {seed})" for seed in range(7)]
    spark.range(25_000, numPartitions=1).selectExpr(
        "id",
        f"if(id % 9 = 0, null, named_struct('a', {noise[0]}, 'b', {noise[1]})) as s",
        f"array({noise[2]}, {noise[3]}) as l",
        f"map({noise[4]}, {noise[5]}) as m",
        f"{noise[6]} as last",
    ).write.option("orc.bloom.filter.columns", "id").orc(path, compression=codec)

    def answer(root):
        rows = spark.read.orc(str(root / "t")).where("id >= 12000")
        return rows.selectExpr("bit_xor(xxhash64(s.b, l))").collect()

    expected = answer(mounted.source)
    assert answer(mounted.path) == expected
    assert mounted.patterns() == {frozenset(["id", "s", "s.b", "l._elem"]): 1}
    assert mounted.table()["columns"] == 8
    assert mounted.optimize("--force")["files_optimized"] == 1
    mounted.evict()
    assert answer(mounted.path) == expected
    assert mounted.counter("bytes_from_layouts") > 0


def test_a_first_read_does_not_wait_for_every_stripes_footer(disk, mount, tmp_path):
    stripes, source = 200, disk.path / "src"
    with disk.fast():
        file = tables.write_orc(source / "t/a.orc", columns=40, row_groups=stripes, rows=1000)
    assert pyarrow.orc.ORCFile(file).nstripes == stripes
    expected = pyarrow.orc.ORCFile(file).read_stripe(7, names(3, 30))
    mounted = mount("--observe", "--access-log", tmp_path / "reads", source=source)
    mounted.evict()

    before = disk.counters()["reads"]
    with pa.OSFile(str(mounted / "t/a.orc")) as handle:
        os.pread(handle.fileno(), 16384, handle.size() - 16384)
        assert pyarrow.orc.ORCFile(handle).read_stripe(7, names(3, 30)) == expected
    assert mounted.patterns() == {frozenset(names(3, 30)): 1}, "its reads still count"
    assert disk.counters()["reads"] - before >= stripes
    mounted.unmount()
    first = json.loads((tmp_path / "reads").read_text().splitlines()[0])
    assert first["device_bytes"] < stripes * 4096 / 4


def test_a_layout_holds_every_footer(mount, source, engine, hot):
    tables.write_orc(source / "t/a.orc")
    mounted = mount()
    mounted.teach("t", [(hot, 10)], "--force")
    mounted.unmount()
    mounted = mount("--observe")
    mounted.evict()
    engine("pyarrow-orc")([str(mounted / "t/a.orc")], hot)
    assert mounted.counter("bytes_from_source") == 0 < mounted.counter("bytes_from_layouts")

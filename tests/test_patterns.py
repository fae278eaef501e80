"""What `patterns` learns from real readers."""

import os
import random
import shutil
import subprocess
import time

import pyarrow.parquet as pq
import pytest

import tables
from harness import colfs, outside_data, refusal, report, wait_until
from tables import names

pytestmark = pytest.mark.on_each_filesystem

QUERIES = [names(0, 1, 17, 60, 119), names(5), names(30, 32, 34, 35, 118)]


def learned(mounted, read, files, columns):
    """The patterns that one query adds, each with the weight that it gained."""
    before = mounted.patterns()
    read([str(file) for file in files], columns)
    gained = {p: weight - before.get(p, 0) for p, weight in mounted.patterns().items()}
    return {pattern: weight for pattern, weight in gained.items() if weight}


@pytest.mark.parametrize("name", ["spark", "spark+crc", "polars", "datafusion"])
def test_exactly_the_columns_that_were_read(name, mount, source, engine):
    # Chunks just over 4 KiB, and chunks that take several requests.
    small = tables.write(source / "small/a.parquet", rows=520)
    large = tables.write(source / "large/a.parquet", row_groups=1, rows=140_000)
    if name.endswith("+crc"):
        tables.write_crc(small)
        tables.write_crc(large)
    mounted, read = mount("--observe"), engine(name.removesuffix("+crc"))
    for file, row_groups in [("small/a.parquet", 4), ("large/a.parquet", 1)]:
        for columns in QUERIES:
            assert learned(mounted, read, [mounted / file], columns) == {
                frozenset(columns): row_groups
            }
        mounted.unmount()
        shutil.rmtree(mounted.store)
        mounted = mount("--observe")


def test_pyarrow_adds_only_the_gaps_that_it_merges(mount, source, engine):
    tables.write(source / "t/a.parquet", rows=600)
    mounted = mount("--observe")
    gained = learned(mounted, engine("pyarrow"), [mounted / "t/a.parquet"], names(3, 5, 8, 90))
    assert gained == {frozenset(names(3, 4, 5, 8, 90)): 4}, "it reads through gaps under 8 KiB"


@pytest.mark.parametrize(("gap", "merged"), [(0, []), (12_000, [4, 6, 7])])
def test_duckdb_adds_only_the_gaps_that_it_merges(gap, merged, mount, source):
    import duckdb

    tables.write(source / "t/a.parquet", rows=600)
    mounted = mount("--observe")
    # Left to itself, DuckDB picks the gap from the latency that it sees.
    database = duckdb.connect()
    database.execute(f"set parquet_prefetch_column_gap = {gap}")
    database.execute(f"select sum(hash(c003, c005, c008, c090)) from '{mounted / 't/a.parquet'}'")
    database.close()
    assert mounted.patterns() == {frozenset(names(3, 5, 8, 90, *merged)): 4}


def test_no_tiny_column_of_rainbows_table_is_missed(mount, source, engine):
    rainbow = outside_data("rainbow")
    colfs("gen", source, "--schema", rainbow / "schema.txt", "--files=1", "--row-groups=2", "--crc")
    lines = (rainbow / "workload.txt").read_text().splitlines()
    queries = [line.split("\t")[2].split(",") for line in random.Random(1).sample(lines, 6)]
    mounted = mount("--observe")
    for name in ["spark", "duckdb", "pyarrow", "polars", "datafusion"]:
        for columns in queries:
            gained = learned(mounted, engine(name), [mounted / "table/part-00000.parquet"], columns)
            assert sum(gained.values()) == 2, name
            assert all(pattern >= set(columns) for pattern in gained), name


def test_tail_probes_and_copies_add_no_pattern(mount, source, wide, engine, spark, tmp_path):
    import datafusion
    import duckdb
    import polars

    tables.write_crc(wide)
    mounted = mount("--observe")
    path = str(mounted / "t/a.parquet")
    pq.read_metadata(path)
    duckdb.sql(f"select count(*) from '{path}'").fetchall()
    polars.scan_parquet(path).collect_schema()
    datafusion.SessionContext().read_parquet(path).count()
    assert len(spark.read.parquet(path).columns) == 120
    for command in (["sha256sum", path], ["cp", path, tmp_path], ["head", "-c", "1M", path]):
        subprocess.run(command, check=True, capture_output=True)
    assert mounted.table()["columns"] == 120
    assert mounted.patterns() == {}


def test_a_closed_duplicate_does_not_split_a_visit_and_idleness_ends_one(mount, wide):
    mounted = mount("--observe")
    with open(mounted / "t/a.parquet", "rb", buffering=0) as file:
        for column in names(4, 50):
            offset, size = tables.chunks(wide)[0][column]
            os.close(os.dup(file.fileno()))
            os.pread(file.fileno(), size, offset)
        # Starting a command would close a copy of the descriptor too.
        time.sleep(7)
        offset, size = tables.chunks(wide)[0]["c090"]
        os.pread(file.fileno(), size, offset)
    assert mounted.patterns() == {frozenset(names(4, 50)): 1, frozenset(names(90)): 1}


def test_partitions_and_added_columns_share_a_table(mount, source):
    old = tables.write(source / "t/day=1/part-0", columns=20)
    new = tables.write(source / "t/day=2/part-0", columns=25)
    staged = tables.write(source / "t/_temporary/part-0", columns=20)
    mounted = mount("--observe")
    for path in (old, new, staged):
        tables.query(mounted / path.relative_to(source), names(2, 9), like=path)
    assert report("patterns", mounted.path) == [{"table": "t", "columns": names(2, 9), "weight": 8}]


def test_patterns_and_layouts_survive_a_remount(mount, optimized, wide, hot):
    patterns = optimized.patterns()
    optimized.unmount()
    mounted = mount("--settle=0s")
    assert mounted.patterns() == patterns == {frozenset(hot): 10}
    assert tables.query(mounted / "t/a.parquet", hot, wide) == tables.query(wide, hot, wide)
    status = mounted.status()
    assert (status["files_optimized"], status["counters"]["bytes_from_source"]) == (1, 0)
    wait_until(lambda: mounted.table()["files"] == 1)
    assert (mounted.table()["state"], mounted.table()["builds"]) == ("optimized", 0)


def test_one_mounts_patterns_feed_another(mount, source, wide, hot, tmp_path):
    first = mount("--observe")
    tables.query(first / "t/a.parquet", hot, wide)
    exported = tmp_path / "patterns.json"
    exported.write_text(colfs("patterns", first.path, "--json").stdout * 2)
    second = mount("--store", tmp_path / "store", at=tmp_path / "second")
    assert second.optimize("--workload", exported, "--force")["files_optimized"] == 1
    assert second.patterns() == {frozenset(hot): 8}

    exported.write_text('[{"table": "nope", "columns": ["x"], "weight": 1}]')
    assert "no table nope" in refusal("optimize", second.path, "--workload", exported)
    exported.write_text("q1\t1\tc003\n")
    assert "patterns --json" in refusal("optimize", second.path, "--workload", exported)


def test_imported_columns_that_no_file_has_are_left_out_and_named(mount, wide, hot):
    mounted = mount()
    status = mounted.teach("t", [([*hot, "c0O3"], 1)], "--force")
    assert (status["unknown_columns"], mounted.table()["columns"]) == (["t: c0O3"], 120)
    assert mounted.patterns() == {frozenset(hot): 1}


def test_a_file_that_hadoop_is_still_copying_teaches_nothing(mount, source, hot):
    path = tables.write(source / "t/a.parquet._COPYING_", row_groups=1)
    mounted = mount()
    tables.query(mounted / "t" / path.name, hot, path)
    assert mounted.optimize("--force")["tables"] == []

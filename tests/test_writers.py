"""Real writers work through the mount."""

import threading

import deltalake
import duckdb
import polars
import pyarrow as pa
import pyarrow.parquet as pq

from harness import wait_until

ROWS = pa.table({"k": [i % 3 for i in range(3000)], "v": list(range(3000))})


def total(path):
    return sum(pq.read_table(path)["v"].to_pylist())


def test_spark_writes_a_partitioned_table_and_overwrites_it(mount, source, spark):
    mounted = mount()
    for rows in (1000, 3000):
        frame = spark.range(rows).selectExpr("id % 3 as k", "id as v")
        frame.write.mode("overwrite").partitionBy("k").parquet(str(mounted / "t"))
        assert spark.read.parquet(str(mounted / "t")).count() == rows
    assert total(source / "t") == sum(range(3000))
    assert not (source / "t/_temporary").exists()


def test_duckdb_copies_over_a_file_and_keeps_a_database(mount, source):
    mounted = mount()
    with duckdb.connect(mounted / "db") as database:
        database.execute("create table t as select range as v from range(3000)")
        for limit in (10, 3000):
            database.execute(f"copy (from t limit {limit}) to '{mounted / 'a.parquet'}'")
    assert total(source / "a.parquet") == sum(range(3000))
    with duckdb.connect(source / "db") as database:
        assert database.execute("select count(*) from t").fetchall() == [(3000,)]


def test_pyarrow_and_polars_overwrite_in_place_and_the_layout_goes(optimized, wide):
    pq.write_table(ROWS, optimized / "t/a.parquet")
    assert (total(wide), optimized.layouts()) == (sum(range(3000)), [])
    polars.DataFrame(ROWS).head(10).write_parquet(optimized / "t/a.parquet")
    assert total(optimized / "t/a.parquet") == 45


def test_racing_delta_commits_all_land_and_read_right_across_swaps(mount, source):
    mounted = mount("--budget=1000%")
    path = mounted / "delta"
    deltalake.write_deltalake(path, ROWS)
    options = {"mode": "append"}
    writers = [
        threading.Thread(target=deltalake.write_deltalake, args=(path, ROWS), kwargs=options)
        for _ in range(4)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for writer in writers:
            step(writer)
    table = deltalake.DeltaTable(path)
    assert table.version() == deltalake.DeltaTable(source / "delta").version() == 4
    for _ in range(2):
        wait_until(lambda: mounted.optimize("--force")["files_built"] == 5)
        mounted.evict()
        assert sum(table.to_pyarrow_dataset().to_table()["v"].to_pylist()) == 5 * sum(range(3000))
    assert mounted.counter("bytes_from_layouts") > 0

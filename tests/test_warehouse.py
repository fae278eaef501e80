"""Hive, Delta and Iceberg tables, and a Spark cluster."""

import subprocess
import sys

import deltalake
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog.sql import SqlCatalog

import tables
from harness import COLFS, ROOT, as_root, swapping, wait_until
from tables import names


def holds_across_swaps(mounted, answer, expected):
    def check():
        assert answer() == expected

    check()
    with swapping(mounted):
        wait_until(lambda: mounted.table()["builds"] >= 6, meanwhile=check)
    mounted.evict()
    served = mounted.counter("bytes_from_layouts")
    check()
    assert mounted.counter("bytes_from_layouts") > served


@pytest.mark.parametrize("kind", ["parquet", "orc"])
def test_hive_serde_reads_a_partitioned_table_that_gained_columns(kind, mount, source, spark):
    write = tables.write if kind == "parquet" else tables.write_orc
    # Hive's readers buffer 64 KiB, which chunks of this size keep from reaching a further column.
    shape = {"row_groups": 2, "rows": 10_000}
    write(source / "t/day=1/000000_0", columns=20, **shape)
    write(source / "t/day=2/000000_0", columns=24, seed=1, **shape)
    write(source / "t/.hive-staging_hive_1/-ext-10000/000000_0", columns=24, **shape)
    mounted = mount("--budget=100%")

    def reader(name, root):
        schema = ", ".join(f"{column} bigint" for column in names(*range(24)))
        spark.sql(
            f"create external table {name} ({schema}) partitioned by (day int) "
            f"stored as {kind} location '{root / 't'}'"
        )
        spark.sql(f"msck repair table {name}")
        sql = f"select day, bit_xor(xxhash64(c002, c011, c022)) from {name} group by day"
        assert "Scan hive" in spark.sql(f"explain {sql}").first()[0]
        return lambda: sorted(spark.sql(sql).collect())

    expected, answer = reader(f"raw_{kind}", source)(), reader(f"mounted_{kind}", mounted.path)
    assert answer() == expected
    assert mounted.patterns() == {frozenset(names(2, 11)): 2, frozenset(names(2, 11, 22)): 2}
    holds_across_swaps(mounted, answer, expected)
    assert len(mounted.layouts()) == 2, "staging is left alone"


def test_sql_in_hives_dialect_loads_a_table_in_the_planned_order(spark, tmp_path):
    (tmp_path / "schema").write_text("a\tint\t1000\nselect\tint\t900000\nc\tint\t1000\n")
    (tmp_path / "workload").write_text("q\t1\ta,c\n")
    spark.sql("create table plain stored as parquet as select 1 a, 2 `select`, 3 c")
    files = ["--schema", tmp_path / "schema", "--workload", tmp_path / "workload"]
    flags = ["--iterations=100", "--emit=sql", "--dialect=hive", "--table=plain"]
    script = subprocess.check_output([COLFS, "plan", *files, *flags], text=True)
    for statement in script.split(";")[:-1]:
        spark.sql(statement)
    [row] = spark.table("plain_ordered").collect()
    assert row.asDict() == {"a": 1, "select": 2, "c": 3}
    assert row[1] != 2


def test_a_new_partition_gets_its_layout_before_anyone_reads_it(mount, source, hot):
    tables.write_orc(source / "t/day=1/000000_0")
    mounted = mount("--settle=0s")
    assert mounted.teach("t", [(hot, 10)])["files_optimized"] == 1
    reads = mounted.counter("reads")
    staged = tables.write_orc(source / "t/_temporary/0/000000_0", columns=125, seed=1)
    staged.parent.rename(source / "t/day=2")
    wait_until(lambda: mounted.table()["files_optimized"] == 2)
    assert mounted.counter("reads") == reads


def test_a_delta_table_reads_right_across_swaps(mount, hot, tmp_path):
    rows = pq.read_table(tables.write(tmp_path / "rows"))
    mounted = mount("--budget=50%")
    for part in (rows[:8000], rows[8000:]):
        deltalake.write_deltalake(mounted / "t", part, mode="append")
    table = deltalake.DeltaTable(mounted / "t")
    expected = rows.select(hot).sort_by(hot[0])
    holds_across_swaps(
        mounted, lambda: table.to_pyarrow_dataset().to_table(hot).sort_by(hot[0]), expected
    )


def test_an_iceberg_table_reads_right_across_swaps(mount, hot, tmp_path):
    rows = pq.read_table(tables.write(tmp_path / "rows"))
    mounted = mount("--budget=50%")
    catalog = SqlCatalog("c", uri=f"sqlite:///{tmp_path}/db", warehouse=mounted.path.as_uri())
    catalog.create_namespace("n")
    table = catalog.create_table("n.t", rows.schema)
    for part in (rows[:8000], rows[8000:]):
        table.append(part)
    expected = rows.select(hot).sort_by(hot[0])
    holds_across_swaps(
        mounted, lambda: table.scan(selected_fields=hot).to_arrow().sort_by(hot[0]), expected
    )


@as_root
@pytest.mark.full
def test_a_spark_cluster_with_a_mount_on_each_worker(tmp_path):
    command = [sys.executable, ROOT / "scripts/cluster.py", tmp_path, "--colfs", COLFS]
    subprocess.run(command, check=True, timeout=230)

"""`colfs plan`."""

import itertools
import math

import pytest

from harness import colfs, outside_data, refusal, report


def arguments(directory):
    return ["plan", "--schema", directory / "schema.txt", "--workload", directory / "workload.txt"]


def rescored(plan, directory):
    """The cost and extra space of a plan under the power function, from its order alone."""
    rows = [line.split("\t") for line in (directory / "schema.txt").read_text().splitlines()]
    sizes = {name: float(size) for name, _, size in rows}
    ends = list(itertools.accumulate(sizes[name] for name in plan["order"]))
    cost = 0
    for pattern in plan["patterns"]:
        assert [plan["order"][at] for at in pattern["positions"]] == pattern["columns"]
        for before, after in itertools.pairwise(sorted(pattern["positions"])):
            gap = ends[after - 1] - ends[before]
            seek = math.sqrt(gap) / 200 if gap <= 36e6 else 3e-9 * gap + 29.696969697
            cost += pattern["weight"] * seek
    assert set(plan["order"]) == set(sizes)
    return cost, ends[-1] / sum(sizes.values()) - 1


def test_rainbows_benchmark_is_beaten_and_a_seed_repeats():
    rainbow = outside_data("rainbow")
    plain = report(*arguments(rainbow), "--iterations=20000", "--seed=7")
    assert plain == report(*arguments(rainbow), "--iterations=20000", "--seed=7")
    assert plain["initial_cost"] == pytest.approx(248_359.22)
    assert plain["cost"] == pytest.approx(rescored(plain, rainbow)[0]) and plain["cost"] < 28_500

    copied = report(*arguments(rainbow), "--iterations=20000", "--budget=5%")
    cost, extra = rescored(copied, rainbow)
    assert copied["cost"] == pytest.approx(cost) and cost < 0.75 * plain["cost"] and extra <= 0.05
    assert sum(pattern["cost"] for pattern in copied["patterns"]) == pytest.approx(cost)
    for algorithm in ("schema", "frequency", "autopart"):
        assert report(*arguments(rainbow), "--algorithm", algorithm)["cost"] > plain["cost"]


@pytest.fixture
def small(tmp_path):
    (tmp_path / "schema.txt").write_text("select\tint\t10\nbig\tint\t1e6\na`b c\tint\t10\n")
    (tmp_path / "workload.txt").write_text("q1\t2\tselect,a`b c\n")
    return arguments(tmp_path)


def test_costs_are_printed_in_total_and_for_each_pattern(small):
    text = colfs(*small, "--memory=8GiB", "--task-slots=8").stdout
    assert text.splitlines()[1].split()[:3] == ["2", "10.00", "0.00"]
    assert "10.00 ms before, 0.00 ms after" in text and "row groups of 512.0 MiB" in text
    assert "raise --memory" in refusal(*small, "--memory=1GiB", "--task-slots=64")
    assert "--task-slots" in refusal(*small, "--memory=1GiB")


def test_a_bad_line_is_named(small, tmp_path):
    (tmp_path / "workload.txt").write_text("q1\t2\tbig\n\nq2\t1\tbgi\n")
    assert 'workload.txt, line 3: unknown column "bgi"' in refusal(*small)


def test_spark_loads_a_table_with_the_emitted_sql(small, spark, tmp_path):
    script = colfs(*small, "--emit=sql", "--table=wide", "--into=shop.ordered").stdout
    order = report(*small)["order"]
    spark.sql(f"create database shop location '{tmp_path / 'shop'}'")
    spark.sql("create temporary view wide as select 1 as `select`, 2 as big, 3 as `a``b c`")
    try:
        for statement in script.split(";\n")[:-1]:
            spark.sql(statement)
        loaded = spark.table("shop.ordered")
        assert (loaded.columns, loaded.first()["a`b c"]) == (order, 3)
    finally:
        spark.sql("drop database shop cascade")
    assert "leave out --budget" in refusal(*small, "--emit=sql", "--budget=5%")

"""Query engines behind one interface, for `colfs bench` and the tests.

As a program it takes an engine's name, and answers one JSON line with another:
{"files": [...], "queries": [[column, ...], ...]} gives {"digests": [...], "seconds": ...}.
The queries of one line run at the same time. {"to_orc": [...]} converts Parquet files, and gives
their new paths.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# Reads the columns of the files. The result is a number, or a table that `digest` reduces to one.
Engine = Callable[[list[str], list[str]], Any]


def quoted(name: str, quote: str = '"') -> str:
    return quote + name.replace(quote, quote * 2) + quote


def duckdb_engine(merges_gaps: bool = True) -> Engine:
    import duckdb

    database = duckdb.connect()
    # Otherwise a repeated query is answered from memory, and measures no filesystem.
    database.execute("set global enable_external_file_cache = false")
    if not merges_gaps:
        database.execute("set global parquet_prefetch_column_gap = 0")

    def read(files: list[str], columns: list[str]) -> Any:
        sql = f"select sum(hash({', '.join(map(quoted, columns))})) from read_parquet(?)"
        return database.cursor().execute(sql, [files]).fetchall()[0][0]

    return read


def pyarrow_engine(kind: str = "parquet") -> Engine:
    from pyarrow.dataset import dataset

    return lambda files, columns: dataset(files, format=kind).to_table(columns=columns)


def polars_engine() -> Engine:
    import polars

    return lambda files, columns: polars.scan_parquet(files).select(columns).collect()


def datafusion_engine() -> Engine:
    import datafusion

    def read(files: list[str], columns: list[str]) -> Any:
        path = files[0] if len(files) == 1 else os.path.commonpath(files)
        frame = datafusion.SessionContext().read_parquet(path)
        return frame.select(*map(quoted, columns)).to_arrow_table()

    return read


def spark_session() -> Any:
    from pyspark.sql import SparkSession

    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    builder = SparkSession.builder.master("local[*]").config("spark.ui.enabled", "false")
    builder = builder.config("spark.ui.showConsoleProgress", "false")
    # Hadoop reads each range on a thread of its own, and each would keep its buffer. Once they fill
    # the JVM's direct memory, a query hangs.
    keep_small = "-Djdk.nio.maxCachedBufferSize=262144"
    builder = builder.config("spark.driver.defaultJavaOptions", keep_small)
    builder = builder.config("spark.driver.host", "127.0.0.1").config("spark.log.level", "ERROR")
    return builder.getOrCreate()


def spark_engine(kind: str = "parquet", vectored: bool = True, session: Any = None) -> Engine:
    from pyspark.sql.types import StructType

    spark = session or spark_session()
    schemas: dict[str, Any] = {}

    def read(files: list[str], columns: list[str]) -> Any:
        # A table in a metastore has its schema there, and Spark does not infer it for each query.
        if files[0] not in schemas:
            schemas[files[0]] = spark.read.load(files[0], kind).schema
        reader = spark.read.option("parquet.hadoop.vectored.io.enabled", vectored)
        reader = reader.schema(StructType([schemas[files[0]][name] for name in columns]))
        hashed = f"bit_xor(xxhash64({', '.join(quoted(name, '`') for name in columns)}))"
        return reader.load(files, kind).selectExpr(hashed).collect()[0][0]

    return read


ENGINES: dict[str, Callable[[], Engine]] = {
    "duckdb": duckdb_engine,
    "pyarrow": pyarrow_engine,
    "polars": polars_engine,
    "datafusion": datafusion_engine,
    "spark": spark_engine,
    "spark-serial": lambda: spark_engine(vectored=False),
    "spark-orc": lambda: spark_engine("orc"),
    "pyarrow-orc": lambda: pyarrow_engine("orc"),
}


def to_orc(path: str) -> str:
    """Replaces a Parquet file with an ORC file that has a stripe for each row group."""
    import pyarrow.orc
    import pyarrow.parquet

    source, converted = pyarrow.parquet.ParquetFile(path), path.removesuffix(".parquet") + ".orc"
    rows = source.metadata.row_group(0).num_rows
    with pyarrow.orc.ORCWriter(converted, batch_size=rows, stripe_size=1) as writer:
        writer.write(source.read())
    os.unlink(path)
    return converted


def digest(result: Any) -> str:
    """The same for the same rows in any order."""
    if isinstance(result, int | None):
        return str(result)
    import polars

    return str(polars.DataFrame(result).hash_rows().sum())


def answer(read: Engine, pool: ThreadPoolExecutor, request: dict[str, Any]) -> Any:
    if "to_orc" in request:
        return list(map(to_orc, request["to_orc"]))
    started = time.perf_counter()
    running = [pool.submit(read, request["files"], query) for query in request["queries"]]
    results = [query.result() for query in running]
    seconds = time.perf_counter() - started
    return {"digests": list(map(digest, results)), "seconds": seconds}


def serve(read: Engine) -> None:
    with ThreadPoolExecutor(max_workers=64) as pool:
        for line in sys.stdin:
            print(json.dumps(answer(read, pool, json.loads(line))), flush=True)


if __name__ == "__main__":
    serve(ENGINES[sys.argv[1]]())

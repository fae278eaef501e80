#!/usr/bin/env python3
"""Runs a Spark standalone master and two workers on loopback, each with its own colfs mount.

Every node sees the table at the same path, in a mount namespace of its own. It checks the answers,
that both mounts learned, and that both serve layouts built from their pooled patterns.
Needs root, Java, and pyspark in this Python.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyspark
from pyspark.sql import SparkSession

HOST = "127.0.0.1"
SPARK_HOME = Path(pyspark.__file__).parent
QUERIES = 4


def check(holds: object, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}")


@contextmanager
def running(*command: str | Path, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("w") as out:
        process = subprocess.Popen(command, stdout=out, stderr=out, start_new_session=True)
    try:
        yield process
    finally:
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(60)


def wait_for(log: Path, words: str, times: int = 1) -> None:
    deadline = time.monotonic() + 90
    while log.read_text().count(words) < times:
        if time.monotonic() > deadline:
            sys.exit(f"{log.name} never said {words!r}:\n{log.read_text()}")
        time.sleep(0.1)


def spark_class(name: str, *arguments: str | Path) -> list[str | Path]:
    program = f"org.apache.spark.deploy.{name.lower()}.{name}"
    return [
        SPARK_HOME / "bin/spark-class",
        program,
        "--host",
        HOST,
        "--webui-port",
        "0",
        *arguments,
    ]


class Worker:
    """A mount in a new namespace, and a Spark worker that has entered it."""

    def __init__(
        self, colfs: str, home: Path, master: str, cleanup: ExitStack, source: Path, flag: str
    ) -> None:
        self.colfs, self.home, self.mountpoint = colfs, home, home.with_name("warehouse")
        home.mkdir()
        mount: list[str | Path] = [colfs, "mount", source, self.mountpoint]
        mount += ["--store", home / "store", flag]
        daemon = cleanup.enter_context(
            running("unshare", "--mount", *mount, log=home / "colfs.log")
        )
        wait_for(home / "colfs.log", "mounted")
        self.inside = ["nsenter", "--mount", f"--target={daemon.pid}"]
        worker = spark_class("Worker", "--cores", "1", "--work-dir", home, master)
        cleanup.enter_context(running(*self.inside, *worker, log=home / "spark.log"))

    def ask(self, command: str, *flags: str) -> Any:
        line = [*self.inside, self.colfs, command, str(self.mountpoint), "--json", *flags]
        return json.loads(subprocess.check_output(line))


def start_master(work: Path, cleanup: ExitStack) -> str:
    with socket.create_server((HOST, 0)) as spare:
        port = spare.getsockname()[1]
    master = spark_class("Master", "--port", str(port))
    cleanup.enter_context(running(*master, log=work / "master.log"))
    wait_for(work / "master.log", "ALIVE")
    return f"spark://{HOST}:{port}"


def evict(root: Path) -> None:
    for path in [*root.glob("shared/table/*"), *root.glob("*/store/*.layout")]:
        with path.open() as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def exercise(spark: SparkSession, workers: list[Worker], work: Path) -> None:
    lines = (work / "shared/workload.txt").read_text().splitlines()
    queries = sorted({line.split("\t")[2] for line in lines})[:QUERIES]

    def answers(root: str) -> list[Any]:
        table = spark.read.parquet(str(work / root / "table"))
        return [table.selectExpr(f"bit_xor(xxhash64({query}))").first() for query in queries]

    expected = answers("shared")
    check(answers("warehouse") == expected, "the answers through the mounts are right")
    exports = []
    for worker in workers:
        patterns = worker.ask("patterns")
        learned = {frozenset(pattern["columns"]) for pattern in patterns}
        asked = {frozenset(query.split(",")) for query in queries}
        check(learned and learned <= asked, f"{worker.home.name} learned the queries' columns")
        (worker.home / "patterns.json").write_text(json.dumps(patterns))
        exports.append(f"--workload={worker.home}/patterns.json")

    # The disk is only said to be slow, so a layout may well measure no faster than its source.
    built = [worker.ask("optimize", "--force", *exports)["files_optimized"] for worker in workers]
    check(built == [8, 8], "each worker built every layout from the pooled patterns")
    evict(work)
    check(answers("warehouse") == expected, "the answers are the same after the swaps")
    served = [worker.ask("status")["counters"]["bytes_from_layouts"] for worker in workers]
    check(all(served), "both workers served from their layouts")


def start_cluster(
    colfs: str, work: Path, source: Path, flag: str, cleanup: ExitStack
) -> tuple[SparkSession, list[Worker]]:
    """Starts a cluster whose workers each see `source` at `work/warehouse`, mounted with a flag."""
    os.environ.update(SPARK_HOME=str(SPARK_HOME), SPARK_LOCAL_IP=HOST)
    # The driver only lists files and reads a footer, so a link will do in place of a mount.
    (work / "warehouse").mkdir()
    (work / "warehouse/table").symlink_to(source / "table")

    master = start_master(work, cleanup)
    workers = [Worker(colfs, work / f"worker-{n}", master, cleanup, source, flag) for n in (1, 2)]
    wait_for(work / "master.log", "Registering worker", times=2)
    settings: dict[str, Any] = {
        "spark.driver.host": HOST,
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "ERROR",
        "spark.cores.max": "2",
        "spark.scheduler.minRegisteredResourcesRatio": "1",
    }
    spark = SparkSession.builder.master(master).config(map=settings).getOrCreate()
    cleanup.callback(spark.stop)
    return spark, workers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", nargs="?", default="/var/tmp", help="where to work")
    parser.add_argument("--colfs", default=str(Path(__file__).parent / "../target/release/colfs"))
    args = parser.parse_args()
    colfs = str(Path(args.colfs).resolve())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))

    with ExitStack() as cleanup:
        work = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=args.dir))).resolve()
        shape = ["--columns=300", "--files=8", "--row-groups=2", "--spread=0", "--crc"]
        subprocess.run([colfs, "gen", work / "shared", *shape], check=True)
        spark, workers = start_cluster(colfs, work, work / "shared", "--seek-model=hdd", cleanup)
        spark.conf.set("spark.sql.files.maxPartitionBytes", "12m")
        exercise(spark, workers, work)


if __name__ == "__main__":
    main()

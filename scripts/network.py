#!/usr/bin/env python3
"""Compares colfs with rclone's own cache of the same size, over an S3 server behind a slow link.

Each cache is filled by one sample of the workload and measured on another, with the page cache
dropped before each query. Needs root.
"""

import argparse
import json
import os
import random
import shlex
import struct
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet

import engines
from remotes import BENEATH_COLFS, S3, wait_until

Query = list[str]
PAGE = 4096
ENGINES = engines.ENGINES | {"duckdb-exact": lambda: engines.duckdb_engine(merges_gaps=False)}
OWN_CACHE = ["--vfs-cache-mode=full", "--vfs-cache-poll-interval=500ms"]
# The settings of rclone that are tried, with its cache and alone.
RCLONE = {
    "default": [],
    "1M": ["--buffer-size=0", "--vfs-read-chunk-size=1M"],
    "128k": ["--buffer-size=0", "--vfs-read-chunk-size=128k", "--direct-io"],
    "streams": ["--buffer-size=0", "--vfs-read-chunk-size=256k", "--vfs-read-chunk-streams=8"],
}
# rclone's cache keeps only what was read last, so earlier training would change nothing.
RCLONE_TRAINING = 40
# rclone does not count a file's metadata, or the partly filled blocks at the ends of its ranges.
UNCOUNTED_BYTES = 128 << 10
# A JVM needs many queries to get near its full speed.
WARMING_ROUNDS = 6
# By then colfs has dropped from its memory what it fetched and did not store.
SETTLE_SECONDS = 0.6


@dataclass
class Cost:
    seconds: float = 0
    fetched: int = 0
    # The bytes of the queries' columns that colfs's store did not have.
    lacking: int = 0


class Bench:
    """A generated table in the object store, and the engines that read it."""

    def __init__(self, args: argparse.Namespace, cleanup: ExitStack) -> None:
        self.args, self.cleanup = args, cleanup
        work = cleanup.enter_context(tempfile.TemporaryDirectory(dir=args.dir))
        self.work, self.local = Path(work).resolve(), Path(work).resolve() / "generated"
        self.colfs("gen", self.local, *shlex.split(args.table))
        self.names = sorted(f"table/{file.name}" for file in self.local.glob("table/*.parquet"))
        self.size = sum((self.local / name).stat().st_size for name in self.names)
        self.budget = int(self.size * args.share)
        self.remote = cleanup.enter_context(S3(self.work / "remote"))
        self.remote.put(self.local / "table", "table")

        lines = [line.strip().split("\t") for line in (self.local / "workload.txt").open()]
        sets, weights = [line[2].split(",") for line in lines], [float(line[1]) for line in lines]
        sample = random.Random(args.seed).choices(sets, weights, k=args.training + args.queries)
        self.training, self.queries = sample[: args.training], sample[args.training :]
        self.chunks = {name: chunks_of(self.local / name) for name in self.names}
        self.engines: dict[str, engines.Engine] = {}
        self.answers: dict[str, object] = {}

    def colfs(self, *arguments: str | Path) -> bytes:
        return subprocess.check_output([self.args.colfs, *arguments])

    def query(self, engine: str, root: Path, query: Query) -> None:
        if engine not in self.engines:
            self.engines[engine] = ENGINES[engine]()
        answer = self.engines[engine]([str(root / name) for name in self.names], query)
        if self.answers.setdefault(f"{engine} {query}", answer) != answer:
            raise SystemExit(f"wrong answer from {root} for {query}")

    def measure(
        self, engine: str, root: Path, queries: list[Query], before: Callable[[Query], int]
    ) -> Cost:
        """Runs the queries one by one. `before` each, it asks how many wanted bytes are lacking."""
        cost = Cost()
        # Spark reads the schema once, and the client lists the directory once.
        self.add(Cost(), engine, root, self.training[-1])
        for query in queries:
            cost.lacking += before(query)
            self.add(cost, engine, root, query)
        return cost

    def add(self, cost: Cost, engine: str, root: Path, query: Query) -> Cost:
        os.sync()
        Path("/proc/sys/vm/drop_caches").write_text("1")
        sent, started = self.remote.sent(), time.monotonic()
        self.query(engine, root, query)
        cost.seconds += time.monotonic() - started
        # What was fetched ahead is charged to its query.
        while (now := self.remote.sent()) > sent:
            cost.fetched, sent = cost.fetched + now - sent, now
            time.sleep(SETTLE_SECONDS)
        return cost

    @contextmanager
    def source(self, *flags: str) -> Iterator[Path]:
        with self.remote.mounted(Path(tempfile.mkdtemp(dir=self.work)), *flags) as source:
            for name in self.names:
                (source / name).stat()
            yield source

    @contextmanager
    def mounted(self, source: Path) -> Iterator[tuple[Path, Path]]:
        """A mount whose probe has ended, and its store."""
        mount, store = (Path(tempfile.mkdtemp(dir=self.work)) for _ in range(2))
        self.colfs("mount", source, mount, "--daemon", "--store", store, f"--budget={self.budget}")
        try:
            self.colfs("optimize", mount)
            yield mount, store
        finally:
            self.colfs("umount", mount)

    def lacking(self, source: Path, store: Path, query: Query) -> int:
        """The bytes of a query's columns that a store lacks, going by docs/store.md."""
        checksums = {}
        for entry in store.glob("*.cache"):
            with entry.open("rb") as file:
                inode, size = struct.unpack_from("<QQ", file.read(1024), 20)
                checksums[inode] = memoryview(file.read(4 * -(-size // PAGE))).cast("I")
        total = 0
        for name, chunks in self.chunks.items():
            held = checksums.get((source / name).stat().st_ino)
            for start, end in (chunk for column in query for chunk in chunks[column]):
                for page in range(start // PAGE, -(-end // PAGE)):
                    if not (held and held[page]):
                        total += min(end, (page + 1) * PAGE) - max(start, page * PAGE)
        return total

    def on_local_files(self, engine: str) -> Cost:
        return self.measure(engine, self.local, self.queries, lambda _: 0)

    def through_colfs(self, engine: str) -> Cost:
        with self.source(*self.args.beneath) as source, self.mounted(source) as (mount, store):
            for query in self.training:
                self.query("duckdb", mount, query)
            return self.measure(
                engine, mount, self.queries, lambda query: self.lacking(source, store, query)
            )

    def through_rclone(self, engine: str, flags: list[str]) -> Cost:
        with tempfile.TemporaryDirectory(dir=self.work) as cache:

            def shrink(_: Query) -> int:
                """rclone keeps to its size only now and then, so this waits until it has."""
                most = 1.02 * self.budget + UNCOUNTED_BYTES * len(self.names)
                wait_until(lambda: used_bytes(Path(cache)) <= most, "rclone's cache")
                return 0

            size = [f"--cache-dir={cache}", f"--vfs-cache-max-size={self.budget}B"]
            with self.source(*OWN_CACHE, *size, *flags) as source:
                with self.remote.without_delay():
                    for query in self.training[-RCLONE_TRAINING:]:
                        self.query("duckdb", source, query)
                return self.measure(engine, source, self.queries, shrink)

    def first_queries(self, engine: str) -> dict[str, Cost]:
        """Each of a few queries with nothing cached, and then again."""
        costs: dict[str, Cost] = defaultdict(Cost)
        for query in self.queries[: self.args.first]:
            for name in self.args.alone:
                with self.source(*RCLONE[name]) as source:
                    self.add(costs[f"source alone, {name}"], engine, source, query)
            with self.source(*self.args.beneath) as source, self.mounted(source) as (mount, store):
                for name in ("colfs, first", "colfs, again"):
                    costs[name].lacking += self.lacking(source, store, query)
                    self.add(costs[name], engine, mount, query)
        return costs

    def on_two_workers(self) -> dict[str, Cost]:
        """Spark on a cluster whose workers each have a mount and a store, over one source."""
        import cluster

        # The workers see only the mounts that were there when they started.
        enter = self.cleanup.enter_context
        source = enter(self.source(*self.args.beneath))
        alone = {name: enter(self.source(*RCLONE[name])) for name in self.args.alone}
        flag = f"--budget={self.budget}"
        spark, workers = cluster.start_cluster(
            self.args.colfs, self.work, source, flag, self.cleanup
        )
        for worker in workers:
            worker.ask("optimize")
        self.engines["spark"] = engines.spark_engine(session=spark)
        mounts = self.work / "warehouse"
        # This gives the right answers.
        for query in self.queries:
            self.query("spark", self.local, query)
        with self.remote.without_delay():
            for query in self.training:
                self.query("spark", mounts, query)
        costs = {"colfs": self.measure("spark", mounts, self.queries, lambda _: 0)}
        for name, root in alone.items():
            costs[f"source alone, {name}"] = self.measure("spark", root, self.queries, lambda _: 0)
        return costs


def chunks_of(path: Path) -> dict[str, list[tuple[int, int]]]:
    """Where each column's chunks start and end."""
    metadata = pyarrow.parquet.read_metadata(path)
    chunks: dict[str, list[tuple[int, int]]] = {}
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            place = start, start + chunk.total_compressed_size
            chunks.setdefault(chunk.path_in_schema, []).append(place)
    return chunks


def used_bytes(directory: Path) -> int:
    # A file may go while `du` runs, which it reports and then goes on.
    sizes = subprocess.run(["du", "-sB1", directory], capture_output=True).stdout
    return int(sizes.split()[0])


def show(engine: str, name: str, cost: Cost) -> None:
    megabytes = {"fetched_mb": cost.fetched / 1e6, "lacking_mb": cost.lacking / 1e6}
    figures = {key: round(it, 2) for key, it in {"seconds": cost.seconds, **megabytes}.items()}
    print(json.dumps({"engine": engine, "through": name, **figures}), flush=True)


def compare(bench: Bench, args: argparse.Namespace) -> None:
    if args.workers:
        for name, cost in bench.on_two_workers().items():
            show("two workers", name, cost)
        return
    for engine in args.engines:
        for query in bench.queries * WARMING_ROUNDS:
            bench.query(engine, bench.local, query)
        show(engine, "local files", bench.on_local_files(engine))
        show(engine, "colfs", bench.through_colfs(engine))
        for name in args.rclone:
            show(engine, f"rclone {name}", bench.through_rclone(engine, RCLONE[name]))
        # If this differs from the first time, the engine was still warming up.
        show(engine, "local files, again", bench.on_local_files(engine))
        for name, cost in bench.first_queries(engine).items() if args.first else []:
            show(engine, name, cost)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("engines", nargs="*", default=["duckdb", "spark"])
    add("--dir", default="/var/tmp", help="where to work")
    add("--colfs", default=str((Path(__file__).parent / "../target/release/colfs").resolve()))
    add("--table", default="", help="flags for `colfs gen`, as one argument")
    add("--share", type=float, default=0.2, help="the size of each cache, as a share of the table")
    add("--rclone", nargs="*", choices=RCLONE, default=list(RCLONE), help="for its cache")
    add("--alone", nargs="*", choices=RCLONE, default=["default", "1M"], help="for no cache")
    add("--beneath", type=shlex.split, default=BENEATH_COLFS, help="rclone's flags beneath colfs")
    add("--training", type=int, default=150)
    add("--queries", type=int, default=20)
    add("--first", type=int, default=0, metavar="N", help="also time N queries on an empty store")
    add("--workers", action="store_true", help="time Spark on two workers instead")
    add("--seed", type=int, default=1)
    return parser


if __name__ == "__main__":
    arguments = parser().parse_args()
    with ExitStack() as stack:
        compare(Bench(arguments, stack), arguments)

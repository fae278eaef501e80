#!/usr/bin/env python3
"""Times many kinds of read through a default mount and on the raw filesystem, and prints the worst.

Each kind runs cached (beside mergerfs, if it is installed), cold on this machine's disk, and cold
on the emulated hard disk before and after optimising. Only the emulated disk needs root. A figure
is the median, over pairs of runs, of the mount's time or bytes divided by the raw filesystem's.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import read_kinds
from read_kinds import KINDS, Kind

CASES = ["cached", "cold", "emulated"]
# Runs of each kind before it is timed, for the caches, the engines' compilers and colfs to settle.
WARM_UPS = 3
# A cached run repeats its read for about this long, so that it can be timed.
CACHED_SECONDS = 0.2
TRAINING_QUERIES = 100


class Cost(NamedTuple):
    seconds: float
    device_bytes: float = 0
    # Known only for the emulated disk, whose model keeps it.
    device_seconds: float = 0


Meter = Callable[[], tuple[float, float]]


def kernel_meter(directory: Path) -> Meter:
    device = directory.stat().st_dev
    stat = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")
    return lambda: (int(stat.read_text().split()[2]) * 512, 0)


def emulated_meter(stats: Path) -> Meter:
    def read() -> tuple[float, float]:
        counters = json.loads(stats.read_text())
        return counters["read_bytes"], counters["busy_s"]

    return read


def settled(meter: Meter) -> tuple[float, float]:
    """The counters once they have stopped moving, so that a prefetch is charged to its read."""
    earlier, latest = None, meter()
    while latest != earlier:
        time.sleep(0.02)
        earlier, latest = latest, meter()
    return latest


def evict(*roots: Path) -> None:
    for path in (path for root in roots for path in root.rglob("*") if path.is_file()):
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


@dataclass
class Benchmark:
    colfs: str
    work: Path
    shape: list[str]
    kinds: dict[str, Kind]
    runs: int
    worst: tuple[float, str] = (0, "")

    @contextmanager
    def mount(self, source: Path, *flags: str) -> Iterator[Path]:
        mountpoint = self.work / "colfs"
        mountpoint.mkdir(exist_ok=True)
        run(self.colfs, "mount", source, mountpoint, "--daemon", *flags)
        try:
            yield mountpoint
        finally:
            run(self.colfs, "umount", mountpoint)

    def copy(self, to: Path) -> Path:
        data = self.work / "data"
        if not data.exists():
            read_kinds.generate(self.colfs, data, self.shape)
        shutil.copytree(data, to)
        os.sync()
        return to

    def compare(
        self, title: str, roots: list[Path], measure: Callable[[Kind, Path, int], Cost]
    ) -> None:
        """Prints a row for each kind. The roots are the raw filesystem, colfs and any peer."""
        print(
            f"\n{title:<28}{'raw, ms':>9}{'time':>8}{'bytes':>8}{'disk time':>11}{'mergerfs':>10}"
        )
        for name, kind in self.kinds.items():
            runs = []
            for number in range(self.runs):
                # Whoever runs second finds the processor's caches warm, so they take turns.
                order = roots[number % len(roots) :] + roots[: number % len(roots)]
                costs = {root: measure(kind, root, number) for root in order}
                runs.append([costs[root] for root in roots])
            raw, *others = zip(*runs, strict=True)
            (wall, size, disk), *peer = (ratios(costs, raw) for costs in others)
            figures = [(wall, 8), (size, 8), (disk, 11), (peer[0][0] if peer else 0, 10)]
            cells = "".join(f"{x:>{width}.2f}" if x else " " * width for x, width in figures)
            raw_ms = 1e3 * statistics.median(cost.seconds for cost in raw)
            print(f"{name:<28}{raw_ms:>9.1f}{cells}".rstrip(), flush=True)
            self.worst = max(self.worst, (max(wall, disk), f"{name} ({title.lower()})"))

    def warm_up(self, roots: list[Path], numbers: range) -> None:
        for name, kind in self.kinds.items():
            for number in numbers:
                first, *others = (read_kinds.answer(kind(root, number)) for root in roots)
                if any(other != first for other in others):
                    raise SystemExit(f"the answers to '{name}' differ")

    def cached(self) -> None:
        """Each side has a copy of its own, since colfs evicts the source's pages that the kernel
        has cached for the mount."""

        def measure(kind: Kind, root: Path, number: int) -> Cost:
            kind(root, number)
            started, count = time.perf_counter(), 0
            while (seconds := time.perf_counter() - started) < CACHED_SECONDS:
                kind(root, number)
                count += 1
            return Cost(seconds / count)

        with ExitStack() as cleanup:
            raw, source = self.copy(self.work / "raw"), self.copy(self.work / "cached")
            roots = [raw, cleanup.enter_context(self.mount(source))]
            if shutil.which("mergerfs"):
                (peer := self.work / "mergerfs").mkdir()
                branch = self.copy(self.work / "branch")
                if subprocess.call(["mergerfs", "-o", "cache.files=auto-full", branch, peer]) == 0:
                    roots.append(peer)
                    cleanup.callback(run, "fusermount3", "-u", peer)
                else:
                    print("mergerfs is left out, since it could not mount.")
            self.warm_up(roots, range(self.runs, self.runs + WARM_UPS))
            self.compare("Cached", roots, measure)

    def compare_cold(self, title: str, source: Path, mountpoint: Path, meter: Meter) -> None:
        def measure(kind: Kind, root: Path, number: int) -> Cost:
            evict(mountpoint, source)
            # A disk's head then starts from the same place, whoever ran last.
            (source / "wide/schema.txt").read_bytes()
            before, started = settled(meter), time.perf_counter()
            kind(root, number)
            seconds = time.perf_counter() - started
            return Cost(seconds, *(b - a for a, b in zip(before, settled(meter), strict=True)))

        self.compare(title, [source, mountpoint], measure)

    def cold(self) -> None:
        source = self.copy(self.work / "cold")
        with self.mount(source) as mountpoint:
            # This returns once the device has been probed.
            run(self.colfs, "optimize", mountpoint)
            self.warm_up([source, mountpoint], range(self.runs, self.runs + WARM_UPS))
            self.compare_cold("Cold, this disk", source, mountpoint, kernel_meter(source))

    def emulated(self) -> None:
        disk = self.work / "disk"
        stats = disk / "dev/stats"
        with ExitStack() as cleanup:
            process = subprocess.Popen([self.colfs, "disk", disk], stdout=subprocess.PIPE)
            cleanup.enter_context(process)
            cleanup.callback(process.terminate)
            if not (process.stdout and process.stdout.readline()):
                raise SystemExit(1)
            stats.write_text("0")
            source, meter = self.copy(disk / "fs/data"), emulated_meter(stats)
            stats.write_text("1")
            with self.mount(source, "--observe") as mountpoint:
                run(self.colfs, "optimize", mountpoint)
                self.warm_up([source, mountpoint], range(self.runs, self.runs + WARM_UPS))
                self.compare_cold("Emulated disk, no layouts", source, mountpoint, meter)
            with self.mount(source) as mountpoint:
                for number in range(self.runs, self.runs + TRAINING_QUERIES):
                    KINDS["query, duckdb"](mountpoint, number)
                    KINDS["large chunks"](mountpoint, number)
                run(self.colfs, "optimize", mountpoint, "--force")
                os.sync()
                self.compare_cold("Emulated disk, optimised", source, mountpoint, meter)


def ratios(costs: tuple[Cost, ...], raw: tuple[Cost, ...]) -> list[float]:
    """For each field, the median ratio over the pairs of runs, or 0 where it was not measured."""
    pairs = [list(zip(cost, base, strict=True)) for cost, base in zip(costs, raw, strict=True)]
    fields = zip(*pairs, strict=True)
    return [statistics.median(a / b if b else 0 for a, b in field) for field in fields]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to `colfs gen`, and shape the wide table."
    )
    parser.add_argument("--dir", default="/var/tmp", help="where to work; needs 8 GB")
    parser.add_argument("--colfs", default=str(Path(__file__).parent / "../target/release/colfs"))
    parser.add_argument("--runs", type=int, default=9, help="pairs of runs for each figure")
    parser.add_argument("--case", choices=CASES, action="append", help="only this; may be repeated")
    parser.add_argument("--kinds", default="", help="only those that match this regular expression")
    args, shape = parser.parse_known_args()
    kinds = {name: kind for name, kind in KINDS.items() if re.search(args.kinds, name)}
    if not kinds or args.runs < 1:
        parser.error("--kinds and --runs leave nothing to run")
    cases = args.case or [case for case in CASES if case != "emulated" or os.geteuid() == 0]

    with tempfile.TemporaryDirectory(dir=args.dir, prefix="colfs-no-harm-") as work:
        benchmark = Benchmark(args.colfs, Path(work).resolve(), shape, kinds, args.runs)
        for case in cases:
            getattr(benchmark, case)()
    if not args.case and "emulated" not in cases:
        print("\nThe emulated disk was left out, since it needs root.")
    print("\nThe worst ratio is {:.2f}, for {}.".format(*benchmark.worst))


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Runs the fio jobs beside this file on a raw directory, on colfs and on mergerfs, all cached.

Needs fio, mergerfs, and DuckDB in this Python. As root it measures --passthrough too.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import duckdb

HERE = Path(__file__).resolve().parent
PLAIN_MIB = 512
RECORDED_QUERIES = 40
REPLAYS = 10
# Runs of each job before it is timed, for the caches to fill and colfs to find the files warm.
WARM_UPS = 3


def run(*command: str | Path, **variables: str) -> str:
    env = os.environ | variables
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=env).stdout


def record(colfs: str, source: Path, mountpoint: Path) -> Path:
    """Runs queries through a mount that logs every read."""
    log = source.with_name("reads.log")
    flags = ["--daemon", "--observe", "--access-log", str(log), f"--store={log.with_name('store')}"]
    run(colfs, "mount", source, mountpoint, *flags)
    try:
        for line in (source / "workload.txt").read_text().splitlines()[:RECORDED_QUERIES]:
            with duckdb.connect() as database:
                sql = f"select sum(hash({line.split()[2]})) from read_parquet(?)"
                database.execute(sql, [f"{mountpoint}/table/*"]).fetchall()
    finally:
        run(colfs, "umount", mountpoint)
    return log


def write_iolog(colfs: str, log: Path, root: Path) -> None:
    """The recorded reads, repeated so that a replay is long enough to time."""
    path = root.with_suffix(".iolog")
    run(colfs, "export", log, "--fio", path, "--root", root)
    lines = path.read_text().splitlines(keepends=True)
    reads = [line for line in lines if " read " in line]
    path.write_text("".join(lines[: lines.index(reads[0])] + reads * REPLAYS))


def megabytes_per_second(job: Path, root: Path, log: Path, seconds: int) -> float:
    variables = {"DIR": str(root), "IOLOG": str(log), "RUNTIME": str(seconds)}
    result = json.loads(run("fio", "--readonly", "--output-format=json", job, **variables))
    return float(result["jobs"][0]["read"]["bw_bytes"]) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", nargs="?", default="/var/tmp", help="where to work")
    parser.add_argument("--colfs", default=str(HERE.parent.parent / "target/release/colfs"))
    parser.add_argument("--seconds", type=int, default=1, help="for each timed job")
    parser.add_argument("--runs", type=int, default=9)
    args = parser.parse_args()

    with ExitStack() as cleanup:
        work = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=args.dir))).resolve()
        mounts: dict[str, list[str]] = {"colfs": []}
        if os.geteuid() == 0:
            mounts["passthrough"] = ["--passthrough"]
        roots = {name: work / name for name in ("raw", *mounts, "mergerfs")}
        for root in roots.values():
            root.mkdir()
        run(args.colfs, "gen", roots["raw"], "--files=2")
        (roots["raw"] / "plain").write_bytes(os.urandom(1 << 20) * PLAIN_MIB)
        os.sync()
        log = record(args.colfs, roots["raw"], roots["colfs"])

        # Each has a copy of its own, since colfs evicts the source's pages that the kernel has
        # cached for the mount.
        def copy(name: str) -> Path:
            return shutil.copytree(roots["raw"], work / f"{name}-source")

        for name, flags in mounts.items():
            run(args.colfs, "mount", copy(name), roots[name], "--daemon", *flags)
            cleanup.callback(run, args.colfs, "umount", roots[name])
        run("mergerfs", "-o", "cache.files=auto-full", copy("mergerfs"), roots["mergerfs"])
        cleanup.callback(run, "fusermount3", "-u", roots["mergerfs"])
        os.sync()
        for root in roots.values():
            write_iolog(args.colfs, log, root)
            (root / "plain").read_bytes()

        print(f"{'MB/s':<14}{''.join(f'{name:>13}' for name in roots)}  colfs / raw")
        for job in sorted(HERE.glob("*.fio")):
            runs = [
                [
                    megabytes_per_second(job, root, root.with_suffix(".iolog"), args.seconds)
                    for root in roots.values()
                ]
                for _ in range(WARM_UPS + args.runs)
            ][WARM_UPS:]
            rates = dict(zip(roots, map(statistics.median, zip(*runs, strict=True)), strict=True))
            cells = "".join(f"{rate:>13.0f}" for rate in rates.values())
            ratio = statistics.median(ours / raw for raw, ours, *_ in runs)
            print(f"{job.stem:<14}{cells}  {ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()

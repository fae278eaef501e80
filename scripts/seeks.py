#!/usr/bin/env python3
"""Compares `colfs probe` and a mount's live figures with the emulated disk's model. Needs root."""

import argparse
import json
import math
import os
import random
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

KIB, MIB = 1 << 10, 1 << 20
FILE_MIB = 1024
GAPS = [256 * KIB, 512 * KIB, MIB, 4 * MIB, 16 * MIB, 128 * MIB]
BACKWARD = -8 * MIB
BYTES_PER_MS = 180e3


def modelled_ms(gap: int) -> float:
    seek = 0.8 + 15 * math.sqrt(abs(gap) / 4e12) + 4.17
    return seek if gap < 0 else min(seek, gap / BYTES_PER_MS)


def hop(path: Path) -> None:
    """Reads pages that lie each gap apart, and runs that are long enough to show the bandwidth."""
    starts = iter(random.sample(range(9, FILE_MIB - 130), 400))
    with path.open("rb", buffering=0) as file:
        for _ in range(25):
            for number, gap in enumerate([*GAPS, BACKWARD]):
                start = next(starts) * MIB + number * 8 * KIB
                os.pread(file.fileno(), 4 * KIB, start)
                os.pread(file.fileno(), 4 * KIB, start + 4 * KIB + gap)
            os.pread(file.fileno(), 400 * KIB, next(starts) * MIB + 600 * KIB)


def compare(probe: dict[str, Any], live: dict[str, Any]) -> None:
    def row(name: str, model: float, *measured: float) -> None:
        cells = "".join(f"{value:>9.2f} ({value / model - 1:+4.0%})" for value in measured)
        print(f"{name:<22}{model:>8.2f}{cells}")

    print(f"{'':<22}{'model':>8}{'probe':>16}{'live':>16}")
    rates = [BYTES_PER_MS * 1e3, probe["bytes_per_second"], live["bytes_per_second"]]
    row("MB/s", *(rate / 1e6 for rate in rates))
    row("backward, ms", modelled_ms(BACKWARD), probe["backward_ms"], live["backward"]["ms"])
    probed = dict(probe["forward"]["points"])
    timed = {seek["distance"].bit_length(): seek["ms"] for seek in live["forward"]}
    for gap in GAPS:
        row(f"forward {gap // KIB} KiB, ms", modelled_ms(gap), probed[gap], timed[gap.bit_length()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", nargs="?", default="/var/tmp", help="where to work; needs 1 GiB")
    parser.add_argument("--colfs", default=str(Path(__file__).parent / "../target/release/colfs"))
    args = parser.parse_args()

    def colfs(*arguments: str | Path) -> bytes:
        return subprocess.check_output([args.colfs, *arguments])

    with ExitStack() as cleanup:
        work = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=args.dir)))
        disk = subprocess.Popen([args.colfs, "disk", work], stdout=subprocess.PIPE)
        cleanup.enter_context(disk)
        cleanup.callback(disk.terminate)
        if not (disk.stdout and disk.stdout.readline()):
            raise SystemExit(1)
        with (work / "fs/file").open("wb") as file:
            file.writelines([random.randbytes(MIB)] * FILE_MIB)
            os.sync()
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        probe = json.loads(colfs("probe", work / "fs", "--json", "--out", work / "model"))

        mountpoint = work / "mnt"
        mountpoint.mkdir()
        colfs("mount", work / "fs", mountpoint, "--daemon", "--seek-model", work / "model")
        cleanup.callback(colfs, "umount", mountpoint)
        hop(mountpoint / "file")
        compare(probe, json.loads(colfs("status", mountpoint, "--json"))["devices"][0]["live"])


if __name__ == "__main__":
    main()

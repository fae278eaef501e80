"""The column cache over real servers: MinIO through rclone, and SFTP through sshfs."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import pytest

import remotes
import tables
from harness import COLFS, ROOT, as_root, wait_until
from tables import names, query

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]
# The flags make each client show a change within a second.
CLIENTS = {
    "s3": (remotes.S3, [*remotes.BENEATH_COLFS, "--dir-cache-time=1s"]),
    "sftp": (remotes.Sftp, ["-o", "dcache_timeout=1,reconnect"]),
}


class Stack(ExitStack):
    """A server, its client's mount, and colfs over that."""

    def __init__(self, kind, mount, work):
        super().__init__()
        server, self.flags = CLIENTS[kind]
        self.remote, self.mount, self.work = self.enter_context(server(work / kind)), mount, work
        self.layers = self.enter_context(ExitStack())
        self.originals, self.versions = {}, 0

    def put(self, name):
        """Adds a file, or replaces it with one of the same size."""
        self.versions += 1
        local = tables.write(self.work / f"{self.versions}.parquet", seed=self.versions)
        self.originals[name] = local
        self.remote.put(local, name)
        # Both clients give times in whole seconds, and colfs caches no file that new.
        time.sleep(2.1)

    def remount(self):
        self.layers.close()
        self.source = self.layers.enter_context(self.remote.mounted(self.work / "net", *self.flags))
        store = "--store", self.work / "store", "--budget=50%"
        self.mounted = self.mount(*store, source=self.source, probe=True, seconds=500)
        self.layers.callback(self.mounted.close)
        model = wait_until(lambda: self.link()["model"])
        assert model["first_byte_ms"] >= 30
        assert model["reads_in_turn"] == model["has_blocks"] == isinstance(self.remote, remotes.S3)

    def link(self):
        return self.mounted.status()["devices"][0]["network"]

    def check(self, name, columns):
        """Checks a query's bytes, and returns how many colfs had fetched."""
        before, like = self.link()["bytes_fetched"], self.originals[name]
        assert query(self.mounted / name, columns, like) == query(like, columns, like)
        wait_until(lambda: self.link()["under_way"] == 0)
        return self.link()["bytes_fetched"] - before


@pytest.fixture(params=CLIENTS)
def stack(request, mount, tmp_path):
    with Stack(request.param, mount, tmp_path) as stack:
        stack.put("t/a.parquet")
        stack.put("t/b.parquet")
        stack.remount()
        yield stack


def test_replaced_and_deleted_objects_and_remounts_give_no_wrong_byte(stack, hot, engine):
    for name in stack.originals:
        assert stack.check(name, hot) > 0 == stack.check(name, hot)
    shown = (stack.source / "t/a.parquet").stat().st_mtime
    stack.put("t/a.parquet")
    wait_until(lambda: (stack.source / "t/a.parquet").stat().st_mtime != shown)
    assert stack.check("t/a.parquet", hot) > 0 == stack.check("t/a.parquet", hot)

    stack.layers.close()
    stack.put("t/a.parquet")
    stack.put("t/0.parquet")
    stack.remount()
    assert stack.check("t/b.parquet", hot) <= 4 * 4096 < stack.check("t/a.parquet", hot)
    read = engine("duckdb")
    through = [str(stack.mounted / name) for name in stack.originals]
    assert read(through, hot) == read(list(map(str, stack.originals.values())), hot)

    stack.remote.delete("t/b.parquet")
    wait_until(lambda: not (stack.source / "t/b.parquet").exists())
    with pytest.raises(FileNotFoundError):
        stack.check("t/b.parquet", hot)


def test_a_server_that_stops_for_a_minute_gives_no_wrong_byte(stack, hot):
    stack.check("t/a.parquet", hot)
    like = stack.originals["t/a.parquet"]
    with ThreadPoolExecutor() as pool:
        with stack.remote.hanging():
            cold = pool.submit(query, stack.mounted / "t/a.parquet", names(20, 60), like)
            assert not wait([cold], timeout=60).done
            assert stack.mounted.status()["cache"]["files"] == 1
        assert cold.result() == query(like, names(20, 60), like)
    assert stack.check("t/a.parquet", hot) <= 4 * 4096


@pytest.mark.parametrize("stack", ["s3"], indirect=True)
def test_a_server_that_is_killed_and_started_again_gives_errors_or_right_bytes(stack, hot):
    stack.check("t/a.parquet", hot)
    stack.remote.stop()
    with ThreadPoolExecutor() as pool:
        cold = pool.submit(stack.check, "t/b.parquet", hot)
        wait([cold], timeout=60)
        stack.remote.start()
        assert isinstance(cold.exception(), OSError | None)
    stack.check("t/b.parquet", hot)
    assert stack.check("t/a.parquet", hot) <= 4 * 4096


@as_root
def test_two_spark_workers_with_their_own_stores_get_right_answers_and_fetch_little(tmp_path):
    command = [sys.executable, ROOT / "scripts/network.py", "--colfs", COLFS, "--dir", tmp_path]
    options = ["--workers", "--table=--columns=200 --patterns=2", "--training=12", "--queries=2"]
    lines = subprocess.check_output(
        [*command, *options, "--share=0.5", "--alone=1M"], text=True
    ).splitlines()
    fetched = {row["through"]: row["fetched_mb"] for row in map(json.loads, lines)}
    assert fetched["colfs"] < fetched["source alone, 1M"] / 2

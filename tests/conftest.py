import functools
import mmap
import os
import re
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest
import pytest_timeout

import engines
import filesystems
import tables
from harness import COLFS, Disk, Mount, write_s3_model
from imitation import Image

HOT = tables.names(3, 40, 77, 110)
CLEANUP_SECONDS = 120
LAST_RESORT = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow tests")


def pytest_timeout_set_timer(item, settings):
    """Ends the run, with every thread's stack, if a test is still there long after its time limit.

    The limit interrupts a test only once, and its cleanup may then wait for the same thing again.
    """

    def end_run():
        # A process cannot exit while one of its threads waits for a daemon.
        for mounted in list(Mount.started):
            mounted.kill_all()
        pytest_timeout.timeout_timer(item, settings)

    timer = threading.Timer(settings.timeout + CLEANUP_SECONDS, end_run)
    timer.daemon = True
    timer.start()
    item.stash[LAST_RESORT] = timer


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    try:
        return (yield)
    finally:
        if LAST_RESORT in item.stash:
            item.stash[LAST_RESORT].cancel()


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("on_each_filesystem"):
        # Real readers take long, and are no more likely to notice a filesystem.
        is_slow = "engine" in metafunc.fixturenames
        others = [
            pytest.param(kind, marks=[pytest.mark.full] * (is_slow or kind != "overlay"))
            for kind in filesystems.KINDS
        ]
        metafunc.parametrize("source", ["plain", *others], indirect=True)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture
def tmp_path():
    """On a disk, since /tmp may be in memory, and open to the other users that tests become."""
    path = Path(tempfile.mkdtemp(prefix="colfs-test-", dir="/var/tmp")).resolve()
    path.chmod(0o755)
    yield path
    shutil.rmtree(path)


@pytest.fixture
def source(request, tmp_path):
    """An empty directory, on the kind of filesystem that its parameter names."""
    path, kind = tmp_path / "src", getattr(request, "param", "plain")
    path.mkdir()
    if kind == "plain":
        yield path
        return
    if os.geteuid() != 0:
        pytest.skip("other filesystems need root")
    (tmp_path / kind).mkdir()
    with filesystems.KINDS[kind](path, tmp_path / kind):
        yield path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def disk(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("the emulated disk needs root")
    disk = Disk(tmp_path / "disk")
    yield disk
    disk.close()


@pytest.fixture
def image(tmp_path):
    with Image(tmp_path) as image:
        yield image


@pytest.fixture
def mount(request, tmp_path, source):
    """Makes mounts that end with the test. Unless told to probe, they assume a hard disk."""
    if "disk" in request.fixturenames:
        request.getfixturevalue("disk")  # so that it is taken down after its mounts
    mounts = []

    def start(*flags, source=source, at=tmp_path / "mnt", probe=False, **options):
        flags = flags if probe or "--seek-model" in flags else (*flags, "--seek-model", "hdd")
        mounts.append(Mount(source, at, flags, tmp_path / "log", **options))
        return mounts[-1]

    yield start
    for started in reversed(mounts):
        started.close()
    log = (tmp_path / "log").read_text(errors="replace") if mounts else ""
    print(log[-4000:])
    assert "panicked" not in log


@pytest.fixture
def share(request, tmp_path, source):
    """`source` through bindfs, which shows each change behind it at once. It takes a flag."""
    path, flags = tmp_path / "share", [request.param] if hasattr(request, "param") else []
    path.mkdir()
    uncached = ["-o", "entry_timeout=0,attr_timeout=0"]
    subprocess.run(["bindfs", *uncached, *flags, source, path], check=True)
    yield path
    subprocess.run(["fusermount3", "-uz", path], check=True)


@pytest.fixture
def cached(mount, tmp_path):
    """Mounts a network filesystem with a local store. Unless told to probe, it is taken for S3."""

    def start(path, *flags, probe=False, like_rclone=False, **options):
        model = write_s3_model(tmp_path / "s3.json", like_rclone)
        given = () if probe else ("--seek-model", model)
        store = "--store", tmp_path / "store"
        return mount(*store, *given, *flags, source=path, probe=probe, **options)

    return start


@pytest.fixture
def passthrough():
    """The flag, where it works."""
    version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    if os.geteuid() != 0 or version < (6, 9):
        pytest.skip("--passthrough needs root and Linux 6.9")
    return "--passthrough"


@pytest.fixture(params=["default", "every-read", "page-cache", "passthrough"])
def mode(request):
    """The flags for each way in which the kernel can read a mount."""
    if request.param == "passthrough":
        return [request.getfixturevalue("passthrough")]
    return [f"--{request.param}"] * (request.param != "default")


@pytest.fixture
def wide(source):
    """One file of 120 columns and 4 row groups, 15 MB in all."""
    return tables.write(source / "t/a.parquet")


@pytest.fixture
def hot():
    return HOT


@pytest.fixture
def optimized(mount, wide):
    """A mount of `wide` whose layout holds the `hot` columns, with nothing cached."""
    mounted = mount("--settle=0s")
    assert mounted.teach("t", [(HOT, 10)], "--force")["files_optimized"] == 1
    mounted.evict()
    return mounted


@pytest.fixture(scope="session", autouse=True)
def resident_program():
    """Keeps colfs's code mapped, and so in memory when a test drops the page cache.

    A daemon that loads its own code during a read counts that among the read's device bytes.
    """
    with (
        open(COLFS, "rb") as file,
        mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ),
    ):
        yield


@pytest.fixture(scope="session", autouse=True)
def hive_settings():
    """Has Spark read Hive tables with Hive's SerDe, and keep its metastore out of the way."""
    with tempfile.TemporaryDirectory() as warehouse:
        settings = [
            "sql.catalogImplementation=hive",
            f"sql.warehouse.dir={warehouse}",
            "sql.hive.convertMetastoreParquet=false",
            "sql.hive.convertMetastoreOrc=false",
            "hadoop.javax.jdo.option.ConnectionURL='jdbc:derby:memory:metastore;create=true'",
            "driver.extraJavaOptions=-Dderby.stream.error.file=/dev/null",
        ]
        flags = " ".join(f"--conf spark.{setting}" for setting in settings)
        os.environ["PYSPARK_SUBMIT_ARGS"] = f"{flags} pyspark-shell"
        yield


@pytest.fixture(scope="session")
def engine():
    return functools.cache(lambda name: engines.ENGINES[name]())


@pytest.fixture(scope="session")
def spark():
    return engines.spark_session()

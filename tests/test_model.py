"""Random operations, changes behind the mount and swaps, against a plain directory as the model."""

import os
import random
import time

import pytest

import tables
from tables import names

NAMES = ["t/a", "t/b", "t/c", "t/k=1/a", "t/k=1/b", "t/k=2/a", "u/a"]
DIRECTORIES = ["t/k=1", "t/k=2", "u"]


class Side:
    """A directory as the test sees it, the way behind it, and its open files."""

    def __init__(self, root, behind):
        self.root, self.behind, self.fds = root, behind, []

    def hold(self, path, flags):
        self.fds.append(os.open(path, flags, 0o644))
        if len(self.fds) > 4:
            os.close(self.fds.pop(0))

    def fd(self, index):
        return self.fds[index % len(self.fds)] if self.fds else -1


def patch(path, offset, data, keep_mtime):
    before = os.stat(path)
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), data, offset)
    if keep_mtime:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def move(directory, to):
    """A rename cannot be the first to reach a directory that moved behind the mount."""
    directory.exists(), to.exists()
    os.rename(directory, to)


def describe(stat):
    return stat.st_mode, stat.st_nlink, stat.st_size


def describe_open(fd):
    """After a burst of reads, only the size and times of an open file are current at once."""
    size = os.fstat(fd).st_size
    time.sleep(0.02)
    return size, describe(os.fstat(fd))


def operation(chance, versions):
    """A name, and a function that does the same to either side."""
    name, other = chance.choices(NAMES, k=2)
    directory, other_directory = chance.choices(DIRECTORIES, k=2)
    offset, index = chance.randrange(len(versions[0])), chance.randrange(4)
    data, version = chance.randbytes(chance.randrange(1, 9000)), chance.choice(versions)
    flags = chance.choice([os.O_RDONLY] * 4 + [os.O_RDWR, os.O_RDWR | os.O_CREAT | os.O_APPEND])
    where, keep_mtime = chance.choice(["root", "behind"]), chance.random() < 0.5

    def at(side, relative):
        return getattr(side, where) / relative

    choices = {
        "replace": (5, lambda s: at(s, name).write_bytes(version)),
        "patch": (3, lambda s: patch(at(s, name), offset, data, keep_mtime)),
        "truncate": (1, lambda s: os.truncate(at(s, name), offset)),
        "unlink": (1, lambda s: os.unlink(at(s, name))),
        "rename": (2, lambda s: os.rename(at(s, name), at(s, other))),
        "link": (1, lambda s: os.link(at(s, name), at(s, other))),
        "chmod": (1, lambda s: os.chmod(at(s, name), 0o600 + index)),
        "mkdir": (2, lambda s: os.mkdir(at(s, directory))),
        "rmdir": (1, lambda s: os.rmdir(at(s, directory))),
        "move": (1, lambda s: move(at(s, directory), at(s, other_directory))),
        "open": (3, lambda s: s.hold(s.root / name, flags)),
        "pwrite": (1, lambda s: os.pwrite(s.fd(index), data, offset)),
        "pread": (6, lambda s: os.pread(s.fd(index), 100_000, offset)),
        "burst": (3, lambda s: [os.pread(s.fd(index), 9000, offset // n) for n in range(1, 9)]),
        "fstat": (2, lambda s: describe_open(s.fd(index))),
        "read": (12, lambda s: tables.scramble(s.root / name)),
        "stat": (3, lambda s: describe(os.stat(s.root / name))),
        "list": (1, lambda s: sorted(os.listdir(s.root / directory))),
    }
    [verb] = chance.choices(list(choices), [weight for weight, _ in choices.values()])
    return f"{verb} {name} {other} from {where}", choices[verb][1]


def outcome(action, side):
    try:
        return action(side)
    except OSError as error:
        return os.strerror(error.errno)


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(s, marks=pytest.mark.full) for s in range(3, 20))]
)
def test_the_mount_matches_a_plain_directory(seed, mount, source, tmp_path):
    assert compare(seed, [], mount, source, tmp_path).counter("bytes_from_layouts") > 0


@pytest.mark.parametrize("flag", ["--every-read", "--page-cache", "--passthrough"])
def test_it_matches_under_every_other_way_of_serving(flag, mount, source, tmp_path, request):
    if flag == "--passthrough":
        request.getfixturevalue("passthrough")
    assert compare(0, [flag], mount, source, tmp_path).counter("bytes_from_layouts") > 0


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(s, marks=pytest.mark.full) for s in range(2, 10))]
)
def test_it_matches_while_files_stay_warm(seed, mount, source, tmp_path):
    mounted = compare(seed, [], mount, source, tmp_path, evictions=0.005)
    assert mounted.status()["opens_cached"] > 0
    # A warm file is read from the cache, so its layout may be built and never read.
    assert "swapped in a layout" in mounted.log.read_text()


@pytest.mark.parametrize("budget", ["200kB", "9MB"])
def test_it_matches_through_the_column_cache(budget, cached, share, source, tmp_path):
    versions = populate(source, tmp_path)
    mounted = cached(share, f"--budget={budget}", "--settle=0s")
    ours, model = Side(mounted.path, source), Side(tmp_path / "model", tmp_path / "model")
    chance = random.Random(budget)
    for step in range(1000):
        description, action = operation(chance, versions)
        # bindfs goes by paths, so its own handles do not follow files as a plain directory's do.
        if description.split()[0] not in ("open", "move"):
            time.sleep(0.02 * (chance.random() < 0.1))  # until the files may be cached
            assert outcome(action, ours) == outcome(action, model), f"step {step}: {description}"
    assert mounted.counter("cache_hits") > 100


def populate(source, tmp_path):
    """Gives the source and the model one file. Returns what files are to be filled with."""
    versions = [
        tables.write(tmp_path / "v", 12, 2, 1500, number).read_bytes() for number in range(3)
    ]
    for root in (source, tmp_path / "model"):
        (root / "t").mkdir(parents=True)
        (root / "t/a").write_bytes(versions[0])
    return versions


def compare(seed, flags, mount, source, tmp_path, evictions=0.1):
    versions = populate(source, tmp_path)
    mounted = mount("--budget=200%", "--settle=0s", *flags)
    mounted.teach("t", [(names(0, 2, 4, 6, 8, 10), 1), (names(1, 2, 5, 9, 11), 1)], "--force")
    ours, model = Side(mounted.path, source), Side(tmp_path / "model", tmp_path / "model")
    chance = random.Random(seed)
    for step in range(1500):
        if chance.random() < 0.03:
            mounted.optimize("--force")
        if chance.random() < evictions:
            mounted.evict()
        description, action = operation(chance, versions)
        assert outcome(action, ours) == outcome(action, model), f"step {step}: {description}"
    for fd in ours.fds + model.fds:
        os.close(fd)
    return mounted

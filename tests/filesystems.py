"""Puts other filesystems under a test's source directory."""

import subprocess
from contextlib import contextmanager

from harness import Mount, kernel_mount


@contextmanager
def xfs(at, scratch):
    with open(scratch / "image", "wb") as image:
        image.truncate(2 << 30)
    subprocess.run(["mkfs.xfs", "-q", image.name], check=True)
    with kernel_mount(at, "-o", "loop", image.name):
        yield


@contextmanager
def overlay(at, scratch):
    layers = {name: scratch / name for name in ("lowerdir", "upperdir", "workdir")}
    for layer in layers.values():
        layer.mkdir()
    options = ",".join(f"{name}={layer}" for name, layer in layers.items())
    with kernel_mount(at, "-t", "overlay", "-o", options, "overlay"):
        yield


@contextmanager
def fuse(at, scratch):
    """Reads go through the page cache."""
    subprocess.run(["bindfs", scratch, at], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", at], check=True)


@contextmanager
def direct_fuse(at, scratch):
    """Reads go past the page cache. This is colfs itself, with nothing to optimise."""
    (scratch / "files").mkdir()
    flags = ["--exclude=*", "--seek-model=hdd", "--store", scratch / "store"]
    beneath = Mount(scratch / "files", at, flags, scratch / "log")
    try:
        yield
    finally:
        beneath.close()


KINDS = {kind.__name__: kind for kind in (xfs, overlay, fuse, direct_fuse)}

"""Running as a service, and installing outside the checkout."""

import os
import socket
import subprocess

import pytest

from harness import COLFS, ROOT, as_root, colfs, is_mounted


@pytest.mark.parametrize("prefix", ["", "@"])
def test_systemd_is_told_once_the_mount_serves(prefix, source, tmp_path):
    (tmp_path / "mnt").mkdir()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        name = f"{prefix}{tmp_path}/notify"
        manager.bind(name.replace("@", "\0"))
        manager.settimeout(30)
        environment = os.environ | {"NOTIFY_SOCKET": name}
        command = [COLFS, "mount", "--seek-model=hdd", "--", source, tmp_path / "mnt"]
        daemon = subprocess.Popen(command, env=environment)
        try:
            assert manager.recv(99).strip() == b"READY=1" and is_mounted(tmp_path / "mnt")
        finally:
            daemon.terminate()
            assert daemon.wait(30) == 0
        assert manager.recv(99).strip() == b"STOPPING=1"


def test_the_mount_helper_takes_flags_as_options(source, tmp_path):
    helper, at = tmp_path / "mount.colfs", tmp_path / "mnt"
    helper.symlink_to(COLFS)
    at.mkdir()
    options = "ro,nofail,nodiratime,x-systemd.after=a,budget=7%,seek_model=hdd"
    if not os.path.exists("/sys/fs/selinux/enforce"):
        options += ',context="system_u:object_r:tmp_t:s0:c1,c2"'
    try:
        subprocess.run([helper, source, at, "-n", "-o", options], check=True, timeout=30)
        assert "budget 7%" in colfs("status", at).stdout
        assert os.statvfs(at).f_flag & os.ST_RDONLY
    finally:
        colfs("umount", at, check=False)
    refused = subprocess.run([helper, source, at, "-o", "nonsense"], capture_output=True, text=True)
    assert refused.returncode == 32 and "no such mount option" in refused.stderr


def test_completions_and_man_pages_cover_the_commands(tmp_path):
    script = colfs("completions", "bash").stdout
    ask = "COMP_WORDS=(colfs mount --bui); COMP_CWORD=2; _colfs colfs --bui mount; echo $COMPREPLY"
    assert subprocess.check_output("bash", input=f"{script}\n{ask}", text=True) == "--build-rate\n"
    colfs("man", tmp_path)
    assert r"colfs\-top(1)" in (tmp_path / "colfs.1").read_text()
    assert r"\-\-budget" in (tmp_path / "colfs-mount.1").read_text()


# The package goes into overlays, which end with the namespace.
INSTALL = """
for dir in usr etc var/lib var/cache var/log; do
    mkdir -p "upper/$dir" "work/$dir"
    layers=lowerdir=/$dir,upperdir=$PWD/upper/$dir,workdir=$PWD/work/$dir
    mount -t overlay overlay -o "$layers" "/$dir"
done
dpkg --path-include='*' --install "$1"
colfs demo "$PWD"
man colfs | grep -q Parquet
test -s /usr/share/bash-completion/completions/colfs
systemd-analyze verify --man=no colfs@warehouse.service

mkdir src mnt; echo data >src/file
trap 'umount -q mnt || true' EXIT
echo "$PWD/src $PWD/mnt colfs nofail,allow_other,budget=10% 0 0" >/etc/fstab
mount -a; mount -a
test "$(cat mnt/file)" = data
colfs status mnt | grep -q 'budget 10%'
umount mnt
mount -t colfs src mnt -o ro
test "$(cat mnt/file)" = data
colfs umount mnt
"""


@as_root
@pytest.mark.full
@pytest.mark.timeout(900)
def test_the_debian_package_runs_the_demo_and_an_fstab_line(tmp_path):
    deb = subprocess.check_output([ROOT / "scripts/package"], text=True).strip()
    command = ["unshare", "--mount", "bash", "-exc", INSTALL, "install", deb]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=200)


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_cargo_installs_it_from_git(tmp_path):
    install = ["cargo", "install", "--locked", "--git", ROOT.as_uri(), "--root", tmp_path]
    subprocess.run([*install, "--target-dir", ROOT / "target/install"], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "bin/colfs", "demo", tmp_path], cwd=tmp_path, check=True)

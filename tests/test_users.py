"""Other users get exactly what the source allows them."""

import json
import os
import shutil
import stat
import subprocess

import pytest

from harness import COLFS, as_root, refusal, repeating

pytestmark = as_root
ALICE, BOB, ANALYSTS = 4101, 4102, 4200
# fusermount3 wants a user with a name.
NOBODY = 65534


def shell(user, script, directory, groups=()):
    options = {"user": user, "group": user, "extra_groups": list(groups), "umask": 0o022}
    command = ["sh", "-ec", f"cd '{directory}'; {script}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def populate(root):
    root.mkdir()
    for name, mode in [
        ("public", 0o644),
        ("private", 0o600),
        ("team", 0o660),
        ("acl", 0o600),
        ("denied", 0o666),
    ]:
        (root / name).write_text(name)
        os.chown(root / name, ALICE, ANALYSTS)
        (root / name).chmod(mode)
    for name, mode in [
        ("closed", 0o700),
        ("shared", 0o2770),
        ("sticky", 0o1777),
        ("inherits", 0o777),
    ]:
        (root / name).mkdir()
        (root / name / "f").write_text(name)
        os.chown(root / name, ALICE, ANALYSTS)
        (root / name).chmod(mode)
    for name, owner, mode in [("setuid", ALICE, 0o4777), ("bobs", BOB, 0o2755)]:
        (root / name).touch()
        os.chown(root / name, owner, ANALYSTS)
        (root / name).chmod(mode)
    for name, entry in [("acl", f"u:{BOB}:r"), ("denied", f"u:{BOB}:-"), ("inherits", "d:o:rwx")]:
        subprocess.run(["setfacl", "-m", entry, root / name], check=True)


def ownership(root):
    stats = {path.relative_to(root): path.lstat() for path in root.rglob("*")}
    return {name: (oct(s.st_mode), s.st_uid, s.st_gid) for name, s in stats.items()}


@pytest.mark.parametrize("groups", [pytest.param((), marks=pytest.mark.full), (ANALYSTS,)])
@pytest.mark.parametrize("where", ["local", "network"])
def test_every_operation_is_allowed_or_denied_as_the_source_does(
    groups, where, mount, cached, share, source, tmp_path
):
    populate(source / "d")
    populate(tmp_path / "model")
    mounted = mount("--allow-other") if where == "local" else cached(share, "--allow-other")
    files = [
        "public",
        "private",
        "team",
        "acl",
        "denied",
        "closed/f",
        "shared/f",
        "sticky/f",
        "setuid",
    ]
    verbs = ["cat {}", "echo x >> {}", "truncate -s1 {}", "touch {}", "chmod 777 {}"]
    verbs += [f"chown {BOB} {{}}", f"setfacl -m u:{BOB}:rw {{}}", "mv {0} {0}2; mv {0}2 {0}"]
    scripts = [verb.format(name) for verb in verbs for name in files]
    # bindfs, which stands for the network, does not apply a default ACL.
    for name in [".", "closed", "shared", "sticky"] + ["inherits"] * (where == "local"):
        scripts += [
            f"ls {name}",
            f"echo x > {name}/new",
            f"mkdir {name}/dir",
            f"ln -s x {name}/soft",
        ]
    scripts += [
        f"setfacl -m u:{ALICE}:r bobs",
        "mkfifo sticky/pipe",
        "rm -f sticky/f",
        "rm -f shared/f",
    ]

    allowed = []
    for script in scripts:
        ours, model = (
            shell(BOB, script, root, groups) for root in (mounted / "d", tmp_path / "model")
        )
        assert (ours.returncode, ours.stdout) == (model.returncode, model.stdout), (
            script + ours.stderr
        )
        assert ownership(source / "d") == ownership(tmp_path / "model"), script
        allowed.append(ours.returncode == 0)
    assert 10 < sum(allowed) < len(allowed) - 10


def test_a_second_user_writes_a_partitioned_table_and_owns_it(mount, source):
    os.chown(source, 0, ANALYSTS)
    source.chmod(0o775)
    mounted = mount("--allow-other")
    steps = "mkdir -p t/_temporary/k=1; echo x > t/_temporary/k=1/p; chmod 640 t/_temporary/k=1/p"
    steps += "; mv t/_temporary/k=1 t; rmdir t/_temporary"
    assert shell(BOB, steps, mounted.path, [ANALYSTS]).stderr == ""
    assert {owner[1:] for owner in ownership(source / "t").values()} == {(BOB, BOB)}


def test_a_change_of_mode_behind_the_mount_counts_at_once(mount, source):
    (source / "f").write_text("secret")
    mounted = mount("--allow-other")
    assert shell(BOB, "cat f", mounted.path).stdout == "secret"
    subprocess.run(["setfacl", "-m", f"u:{BOB}:-", source / "f"], check=True)
    assert "Permission denied" in shell(BOB, "cat f", mounted.path).stderr


def test_the_store_and_the_socket_are_closed_to_others(mount, wide, hot, tmp_path):
    binary = shutil.copy(COLFS, tmp_path)
    mounted = mount("--allow-other")
    mounted.teach("t", [(hot, 1)], "--force")
    assert all(
        stat.S_IMODE(p.stat().st_mode) & 0o077 == 0
        for p in [mounted.store, *mounted.store.iterdir()]
    )
    for script in (f"ls {mounted.store}", "ls .colfs", "ls /run/colfs", f"{binary} patterns ."):
        result = shell(BOB, script, mounted.path)
        assert (result.returncode != 0, result.stdout) == (True, ""), script


def test_without_allow_other_nobody_else_gets_in(mount, tmp_path):
    assert "Permission denied" in shell(BOB, f"ls {mount().path}", tmp_path).stderr


@pytest.mark.parametrize("planted", ["directory", "symlink"])
def test_a_planted_store_is_refused(planted, source, tmp_path):
    (tmp_path / "target").mkdir()
    source.chmod(0o1777)
    script = "mkdir .colfs" if planted == "directory" else f"ln -s {tmp_path}/target .colfs"
    assert shell(BOB, script, source).returncode == 0
    assert "cannot use the store" in refusal("mount", source, source, timeout=20)
    assert os.listdir(tmp_path / "target") == []


def test_swapping_a_directory_for_a_symlink_never_leads_the_daemon_outside(mount, source, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir(mode=0o700)
    (outside / "f").write_text("secret")
    (source / "real").mkdir()
    (source / "real").chmod(0o777)
    (source / "real/f").write_text("public")
    (source / "link").symlink_to(outside)
    mounted = mount("--allow-other")

    def swap():
        for name in ("real", "link"):
            (source / name).rename(source / "d")
            os.sched_yield()
            (source / "d").rename(source / name)

    with repeating(swap):
        attempts = (
            "for i in $(seq 3000); do read -r x < d/f || echo $x; x=; true > d/new || true; done"
        )
        seen = shell(BOB, attempts, mounted.path).stdout
    assert "secret" not in seen and "public" in seen
    assert os.listdir(outside) == ["f"]


def without_root(script, directory):
    """Runs in a namespace of its own, where /dev/fuse is open to all as it is on most systems."""
    (directory / "dev").mkdir()
    (directory / "script").write_text(script)
    device = (
        "mount -t tmpfs none dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse"
    )
    user = f"setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups sh -e script"
    command = ["unshare", "-m", "sh", "-ec", f"{device}; {user}"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=150)
    shutil.rmtree(f"/tmp/colfs-{NOBODY}", ignore_errors=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.full
def test_the_demo_works_without_root(source, tmp_path):
    os.chown(source, NOBODY, NOBODY)
    demo = without_root(f"timeout 120 {shutil.copy(COLFS, tmp_path)} demo src --json", tmp_path)
    assert demo["after"]["device_reads"] < demo["raw"]["device_reads"] / 3
    assert demo["files_optimized"] == 3 and os.listdir(source) == []


def test_it_works_without_root(source, wide, hot, tmp_path):
    binary = shutil.copy(COLFS, tmp_path)
    (tmp_path / "mnt").mkdir()
    for path in (source, tmp_path / "mnt"):
        os.chown(path, NOBODY, NOBODY)
    (tmp_path / "w.json").write_text(json.dumps([{"table": "t", "columns": hot, "weight": 1}]))
    script = f"""
        timeout 60 {binary} mount src mnt --log src/.log & trap 'kill $!' EXIT
        until [ -e mnt/t ]; do kill -0 $!; sleep 0.05; done
        {binary} optimize mnt --workload w.json --force >&2
        tail -c 100 mnt/t/a.parquet >/dev/null
        cmp mnt/t/a.parquet src/t/a.parquet
        echo new > mnt/new
        {binary} status mnt --json
        {binary} umount mnt
        trap - EXIT
    """
    status = without_root(script, tmp_path)
    assert status["files_optimized"] == 1 and status["counters"]["bytes_from_layouts"] > 0
    assert (source / "new").stat().st_uid == NOBODY

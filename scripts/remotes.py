"""Real servers on loopback, behind a slow link, and the network filesystems that mount them."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hdfs import free_port, install

HOST = "127.0.0.1"
# What docs/network.md recommends for rclone beneath colfs.
BENEATH_COLFS = [
    "--direct-io",
    "--buffer-size=0",
    "--vfs-read-wait=0",
    "--vfs-read-chunk-size=256k",
    "--vfs-read-chunk-size-limit=256k",
]


def program(name: str) -> Path:
    """rclone or MinIO, installed on first use."""
    return install("network", "rclone>=1.68", "minio-server") / "bin" / name


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out waiting for {what}")
        time.sleep(0.05)


class Remote(ExitStack):
    """A server, which its clients reach through a link of 30 ms and 85 MB/s a connection."""

    def __init__(self, work: Path) -> None:
        super().__init__()
        self.work, self.files, self.delay_ms = work, work / "files", 30.0
        self.files.mkdir(parents=True)
        self.direct_port = free_port()
        # Nothing may make a client look for credentials or a proxy elsewhere.
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(work)}
        self.configure()
        self.start()
        self.callback(self.stop)
        command = [
            sys.executable,
            str(Path(__file__).with_name("slow_link.py")),
            str(self.direct_port),
        ]
        self.link = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.enter_context(self.link)
        self.callback(self.link.kill)
        assert self.link.stdout
        self.port = int(self.link.stdout.readline())
        self.sent()

    def configure(self) -> None:
        """Adds to the environment of the server and its clients."""

    def server_command(self) -> list[str | Path]:
        raise NotImplementedError

    def mount_command(self, at: Path) -> list[str | Path]:
        raise NotImplementedError

    def put(self, local: Path, name: str) -> None:
        """Adds or replaces a file, or those of a directory, behind every mount."""
        raise NotImplementedError

    def delete(self, name: str) -> None:
        raise NotImplementedError

    def start(self) -> None:
        with (self.work / "server.log").open("a") as log:
            command, env = self.server_command(), self.environment
            self.server = subprocess.Popen(command, env=env, stdout=log, stderr=log)

        def is_listening() -> bool:
            with socket.socket() as probe:
                return probe.connect_ex((HOST, self.direct_port)) == 0

        wait_until(is_listening, "the server")

    def stop(self) -> None:
        self.server.kill()
        self.server.wait()

    @contextmanager
    def hanging(self) -> Iterator[None]:
        self.answerer().send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.answerer().send_signal(signal.SIGCONT)

    def answerer(self) -> subprocess.Popen[bytes]:
        """The process without which no client gets an answer."""
        return self.server

    def sent(self) -> int:
        """Puts `delay_ms` into effect, and returns the bytes that the clients have been sent."""
        assert self.link.stdin and self.link.stdout
        self.link.stdin.write(f"{self.delay_ms}\n".encode())
        self.link.stdin.flush()
        return int(self.link.stdout.readline())

    @contextmanager
    def without_delay(self) -> Iterator[None]:
        usual, self.delay_ms = self.delay_ms, 0
        self.sent()
        yield
        self.delay_ms = usual
        self.sent()

    @contextmanager
    def mounted(self, at: Path, *flags: str) -> Iterator[Path]:
        at.mkdir(exist_ok=True)
        with (self.work / "client.log").open("a") as log:
            command = [*self.mount_command(at), *flags]
            client = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)
        try:
            wait_until(lambda: os.path.ismount(at), f"a mount at {at}")
            yield at
        finally:
            subprocess.run(["fusermount3", "-uz", at], check=False)
            client.kill()
            client.wait()


class S3(Remote):
    """MinIO, mounted by rclone."""

    def configure(self) -> None:
        user, key = "colfs", secrets.token_hex(16)
        self.environment |= {
            "MINIO_ROOT_USER": user,
            "MINIO_ROOT_PASSWORD": key,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "RCLONE_CONFIG": "/dev/null",
            "RCLONE_S3_PROVIDER": "Minio",
            "RCLONE_S3_ACCESS_KEY_ID": user,
            "RCLONE_S3_SECRET_ACCESS_KEY": key,
        }

    def server_command(self) -> list[str | Path]:
        return [program("minio"), "server", f"--address={HOST}:{self.direct_port}", self.files]

    def mount_command(self, at: Path) -> list[str | Path]:
        endpoint = f"--s3-endpoint=http://{HOST}:{self.port}"
        return [program("rclone"), "mount", endpoint, "--use-server-modtime", ":s3:warehouse", at]

    def rclone(self, *arguments: str | Path) -> None:
        endpoint = f"--s3-endpoint=http://{HOST}:{self.direct_port}"
        subprocess.run([program("rclone"), endpoint, *arguments], env=self.environment, check=True)

    def put(self, local: Path, name: str) -> None:
        self.rclone("copyto", "--quiet", "--ignore-times", local, f":s3:warehouse/{name}")

    def delete(self, name: str) -> None:
        self.rclone("deletefile", f":s3:warehouse/{name}")


class Sftp(Remote):
    """OpenSSH's SFTP server without SSH around it, mounted by sshfs."""

    def server_command(self) -> list[str | Path]:
        listen = f"TCP-LISTEN:{self.direct_port},bind={HOST},reuseaddr,fork,nodelay"
        return ["socat", listen, "EXEC:/usr/lib/openssh/sftp-server"]

    def mount_command(self, at: Path) -> list[str | Path]:
        return ["sshfs", "-f", "-o", f"directport={self.port}", f"{HOST}:{self.files}", at]

    def answerer(self) -> subprocess.Popen[bytes]:
        # Each connection has a server process of its own.
        return self.link

    def put(self, local: Path, name: str) -> None:
        if local.is_dir():
            shutil.copytree(local, self.files / name, dirs_exist_ok=True)
        else:
            (self.files / name).parent.mkdir(parents=True, exist_ok=True)
            Path(shutil.copy(local, self.work / "upload")).rename(self.files / name)

    def delete(self, name: str) -> None:
        (self.files / name).unlink()

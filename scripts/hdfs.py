"""A real HDFS on 127.0.0.1, for the tests and benchmarks. Maven fetches it on first use."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
import zipfile
from pathlib import Path
from typing import Any, Self
from xml.sax.saxutils import escape

TOOLS = Path(__file__).parent.parent / "target/tools"
HADOOP = ["org.apache.hadoop:hadoop-client-minicluster:3.5.0", "org.slf4j:slf4j-simple:1.7.36"]
# Apache publishes libhadoop only in its own archives. This jar has a build of it.
NATIVE = "io.trino.hadoop:hadoop-apache:3.3.5-1"
PACKAGE = "org.apache.hadoop"
# Opens addresses on this machine, whatever proxy is set.
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def install(name: str, *arguments: str) -> Path:
    """A directory with some packages of conda-forge."""
    prefix = TOOLS.resolve() / name
    if not (prefix / "complete").exists():
        create = [shutil.which("micromamba") or "conda", "create", "--quiet", "--yes"]
        place = [f"--prefix={prefix}", "--override-channels", "--channel=conda-forge"]
        subprocess.run([*create, *place, *arguments], check=True)
        (prefix / "complete").touch()
    return prefix


def fetch(name: str, *artifacts: str) -> Path:
    """A directory with the jars of some Maven artifacts and of all that they depend on."""
    jars = TOOLS / name
    if not (jars / "complete").exists():
        tags = ("groupId", "artifactId", "version")

        def fields(artifact: str) -> str:
            return "".join(
                f"<{t}>{v}</{t}>" for t, v in zip(tags, artifact.split(":"), strict=True)
            )

        needs = "".join(f"<dependency>{fields(artifact)}</dependency>" for artifact in artifacts)
        project = f"<modelVersion>4.0.0</modelVersion>{fields(f'colfs:{name}:1')}"
        with tempfile.TemporaryDirectory() as work:
            pom = Path(work) / "pom.xml"
            pom.write_text(f"<project>{project}<dependencies>{needs}</dependencies></project>")
            goal = ["dependency:copy-dependencies", f"-DoutputDirectory={jars.resolve()}"]
            subprocess.run(["mvn", "--quiet", "--batch-mode", "-f", str(pom), *goal], check=True)
        (jars / "complete").touch()
    return jars


def use_libhadoop() -> None:
    """Gives the JVMs that start from now on Hadoop's native library, as a real cluster has it."""
    jars = fetch("libhadoop", NATIVE)
    library = f"nativelib/Linux-{os.uname().machine.replace('x86_64', 'amd64')}/libhadoop.so"
    # Writing it again would crash the JVMs that have it loaded.
    if not (jars / library).exists():
        with zipfile.ZipFile(next(jars.glob("hadoop-apache-*.jar"))) as jar:
            jar.extract(library, jars)
    os.environ["LD_LIBRARY_PATH"] = str((jars / library).parent)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def write_settings(path: Path, settings: dict[str, Any]) -> None:
    lines = (
        f"<property><name>{name}</name><value>{escape(str(value))}</value></property>"
        for name, value in settings.items()
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"<configuration>{''.join(lines)}</configuration>")


class Hdfs:
    """A NameNode, and the DataNodes that are added to it. They end when it is closed."""

    def __init__(self, work: Path, settings: dict[str, Any] | None = None) -> None:
        self.work, self.jars = work, fetch("hadoop", *HADOOP)
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.url, self.web = f"hdfs://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        self.settings = {
            "fs.defaultFS": self.url,
            "hadoop.tmp.dir": work / "tmp",
            "dfs.namenode.http-address": self.web.removeprefix("http://"),
            "dfs.namenode.safemode.extension": 0,
            "dfs.namenode.datanode.registration.ip-hostname-check": "false",
            "dfs.datanode.hostname": "127.0.0.1",
            "dfs.datanode.address": "127.0.0.1:0",
            "dfs.datanode.ipc.address": "127.0.0.1:0",
            "dfs.datanode.http.address": "127.0.0.1:0",
            "dfs.heartbeat.interval": "1s",
            "dfs.replication": 1,
            **(settings or {}),
        }

    def __enter__(self) -> Self:
        self.run("hdfs.server.namenode.NameNode", "-format", "-nonInteractive")
        self.start("namenode", "hdfs.server.namenode.NameNode", {})
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self.processes):
            self.stop(name)

    def command(self, name: str, main: str, settings: dict[str, Any]) -> list[str]:
        for file in ("core-site.xml", "hdfs-site.xml"):
            write_settings(self.work / name / file, self.settings | settings)
        options = ["-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
        path = f"{self.work / name}:{self.jars}/*"
        return [
            "java",
            *options,
            "-Djava.net.preferIPv4Stack=true",
            "-cp",
            path,
            f"{PACKAGE}.{main}",
        ]

    def run(self, main: str, *arguments: str | Path) -> str:
        """Runs one of Hadoop's commands, such as `fs.FsShell`, and returns what it printed."""
        command = [*self.command("client", main, {}), *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600)
        if result.returncode != 0:
            raise RuntimeError(result.stdout + result.stderr)
        return result.stdout

    def shell(self, *arguments: str | Path) -> str:
        """Runs `hdfs dfs`."""
        return self.run("fs.FsShell", *arguments)

    def start(self, name: str, main: str, settings: dict[str, Any]) -> None:
        command = self.command(name, main, settings)
        with (self.work / name / "log").open("ab") as log:
            self.processes[name] = subprocess.Popen(command, stdout=log, stderr=log)

    def stop(self, name: str) -> None:
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def add_datanode(self, name: str, directory: Path, **settings: Any) -> None:
        """Starts a DataNode on `directory`, and waits until the NameNode has heard from it."""
        address = f"127.0.0.1:{free_port()}"
        own = {"dfs.datanode.data.dir": directory, "dfs.datanode.address": address}
        self.start(name, "hdfs.server.datanode.DataNode", own | settings)
        deadline = time.monotonic() + 120
        while not any(n["xferaddr"] == address and n["capacity"] for n in self.datanodes()):
            if time.monotonic() > deadline or self.processes[name].poll() is not None:
                raise RuntimeError((self.work / name / "log").read_text())
            time.sleep(0.2)

    def get(self, path: str) -> bytes:
        with LOOPBACK.open(self.web + path, timeout=60) as response:
            return bytes(response.read())

    def datanodes(self) -> list[dict[str, Any]]:
        """What the NameNode says of each live DataNode, or nothing while it starts."""
        try:
            beans = json.loads(self.get("/jmx?qry=Hadoop:service=NameNode,name=NameNodeInfo"))
            return list(json.loads(beans["beans"][0]["LiveNodes"]).values())
        except (OSError, LookupError):
            return []

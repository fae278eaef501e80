"""Hive 4, Trino and Spark 3.5 on 127.0.0.1, for the tests and benchmarks.

Each is fetched on first use, from Maven Central or conda-forge, and runs in a JVM of its own.
"""

import json
import subprocess
import time
import urllib.request
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Self

from py4j.java_gateway import GatewayParameters, JavaGateway, launch_gateway
from py4j.protocol import Py4JJavaError

from engines import quoted
from hdfs import LOOPBACK, fetch, free_port, install, write_settings

HIVE = [
    "org.apache.hive:hive-exec:4.0.1",
    "org.apache.hive:hive-serde:4.0.1",
    "org.apache.hive:hive-standalone-metastore-server:4.0.1",
    "org.apache.hadoop:hadoop-client:3.3.6",
    "org.apache.hadoop:hadoop-hdfs:3.3.6",
    "org.apache.tez:tez-dag:0.10.4",
    "org.apache.tez:tez-mapreduce:0.10.4",
]
SPARK = "org.apache.spark:spark-sql_2.12:3.5.10"
TRINO = "trino-server=434"
# These engines are older than Java's modules, and reach into them.
OPENED = ["lang", "lang.invoke", "net", "nio", "util", "util.concurrent", "util.concurrent.atomic"]
JAVA_OPTIONS = [
    "-Xmx3g",
    "-Djava.net.preferIPv4Stack=true",
    "--add-opens=java.base/sun.nio.ch=ALL-UNNAMED",
    *(f"--add-opens=java.base/java.{package}=ALL-UNNAMED" for package in OPENED),
]


class SqlEngine(ABC):
    """An engine that works in the directory `work`. It ends when it is closed."""

    quote = "`"
    process: subprocess.Popen[bytes]

    def __init__(self, work: Path) -> None:
        work.mkdir(parents=True, exist_ok=True)
        self.work, self.log = work, (work / "log").open("ab")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object = None, error: object = None, *_: object) -> None:
        # Only the JVM can describe an exception of its own.
        trace = str(error) if isinstance(error, Py4JJavaError) else None
        self.process.kill()
        self.process.wait()
        self.log.close()
        if trace:
            raise RuntimeError(trace) from None

    @abstractmethod
    def execute(self, sql: str) -> str | None:
        """Runs a statement, and returns the first value of its result if it has one."""

    @abstractmethod
    def create(self, table: str, kind: str, location: str, columns: list[str]) -> None:
        """Declares a table of binary columns, whose files are of this `kind`."""

    @abstractmethod
    def digest(self, table: str, columns: list[str]) -> str | None:
        """Reads the columns. The result is the same for the same rows in any order."""

    def listed(self, columns: list[str], form: str = "{}") -> str:
        return ", ".join(form.format(quoted(name, self.quote)) for name in columns)

    def embed(self, *classpath: Path) -> Any:
        """Starts a JVM, and returns its packages."""
        port, token, self.process = launch_gateway(
            classpath=":".join(map(str, classpath)),
            javaopts=JAVA_OPTIONS,
            cwd=self.work,
            redirect_stderr=self.log,
            die_on_exit=True,
            enable_auth=True,
            return_proc=True,
        )
        # Otherwise each object that is freed tries to tell the JVM, even once that has ended.
        parameters = GatewayParameters(port=port, auth_token=token, enable_memory_management=False)
        return JavaGateway(gateway_parameters=parameters).jvm


class Hive(SqlEngine):
    """Hive's query driver and its metastore in one process, with Tez in local mode."""

    def __init__(self, work: Path) -> None:
        super().__init__(work)
        settings = {
            "javax.jdo.option.ConnectionURL": "jdbc:derby:memory:metastore;create=true",
            "datanucleus.schema.autoCreateAll": "true",
            "hive.metastore.schema.verification": "false",
            "hive.metastore.warehouse.dir": work / "warehouse",
            "hive.exec.scratchdir": work / "scratch",
            "hive.exec.local.scratchdir": work / "local",
            "hive.user.install.directory": work / "installed",
            "hadoop.tmp.dir": work / "tmp",
            # Otherwise a repeated query reads no file.
            "hive.query.results.cache.enabled": "false",
            "hive.stats.autogather": "false",
            "hive.stats.column.autogather": "false",
            "hive.execution.engine": "tez",
            "tez.local.mode": "true",
            "tez.local.mode.without.network": "true",
            "tez.runtime.optimize.local.fetch": "true",
            "tez.am.tez-ui.webservice.enable": "false",
            "tez.ignore.lib.uris": "true",
        }
        write_settings(work / "conf/hive-site.xml", settings)
        jars = fetch("hive", *HIVE)
        # Hadoop comes twice, and the copy whose own libraries are renamed does not fit Hive.
        usable = [jar for jar in jars.glob("*.jar") if "hadoop-client-" not in jar.name]
        self.jvm = self.embed(work / "conf", *sorted(usable, key=lambda j: "hive-" not in j.name))
        self.hive = self.jvm.org.apache.hadoop.hive
        self.session = self.hive.ql.session.SessionState.start(self.hive.conf.HiveConf())

    def set(self, name: str, value: str) -> None:
        self.session.getConf().set(name, value)

    def execute(self, sql: str) -> str | None:
        self.hive.ql.session.SessionState.setCurrentSessionState(self.session)
        driver = self.hive.ql.DriverFactory.newDriver(self.session.getConf())
        try:
            driver.run(sql)
            driver.getResults(rows := self.jvm.java.util.ArrayList())
            return str(rows[0]) if rows else None
        finally:
            driver.close()

    def create(self, table: str, kind: str, location: str, columns: list[str]) -> None:
        declared = f"{table} ({self.listed(columns, '{} binary')}) stored as {kind}"
        self.execute(f"create external table {declared} location '{location}'")

    def digest(self, table: str, columns: list[str]) -> str | None:
        return self.execute(f"select sum(hash({self.listed(columns)})) from {table}")


class Spark3(SqlEngine):
    """Spark 3.5, whose Parquet reader seeks and reads on where Spark 4's asks for ranges."""

    def __init__(self, work: Path) -> None:
        super().__init__(work)
        session = self.embed(fetch("spark3", SPARK) / "*").org.apache.spark.sql.SparkSession
        builder = session.builder().master("local[*]").config("spark.ui.enabled", "false")
        builder = builder.config("spark.driver.host", "127.0.0.1")
        self.session = builder.config("spark.driver.bindAddress", "127.0.0.1").getOrCreate()
        self.session.sparkContext().setLogLevel("ERROR")

    def execute(self, sql: str) -> str | None:
        rows = self.session.sql(sql).collectAsList()
        return str(rows[0].get(0)) if rows else None

    def create(self, table: str, kind: str, location: str, columns: list[str]) -> None:
        declared = f"{table} ({self.listed(columns, '{} binary')}) using {kind}"
        self.execute(f"create table {declared} location '{location}'")

    def digest(self, table: str, columns: list[str]) -> str | None:
        return self.execute(f"select bit_xor(xxhash64({self.listed(columns)})) from {table}")


class Trino(SqlEngine):
    """A server of one node, whose Hive connector keeps its metastore in files."""

    quote = '"'

    def __init__(self, work: Path) -> None:
        super().__init__(work)
        home, port = self.fetch() / "opt/trino-server", free_port()
        self.url = f"http://127.0.0.1:{port}"
        (work / "plugin").mkdir()
        (work / "plugin/hive").symlink_to(home / "plugin/hive")
        (work / "etc/catalog").mkdir(parents=True)
        catalog = ["connector.name=hive", "hive.metastore=file", "hive.security=allow-all"]
        catalog += [f"hive.metastore.catalog.dir=file://{work}/metastore"]
        (work / "etc/catalog/hive.properties").write_text("\n".join(catalog))
        settings = [
            "node.environment=colfs",
            "node.internal-address=127.0.0.1",
            "node.bind-ip=127.0.0.1",
            f"http-server.http.port={port}",
            f"discovery.uri={self.url}",
        ]
        (work / "etc/config.properties").write_text("\n".join(settings))
        options = [*JAVA_OPTIONS, "-Dconfig=etc/config.properties", "-cp", f"{home}/lib/*"]
        command = ["java", *options, "-Djdk.attach.allowAttachSelf", "io.trino.server.TrinoServer"]
        self.process = subprocess.Popen(command, cwd=work, stdout=self.log, stderr=self.log)
        deadline = time.monotonic() + 300
        while not self.has_started():
            if time.monotonic() > deadline or self.process.poll() is not None:
                self.__exit__()
                raise RuntimeError((work / "log").read_text())
            time.sleep(0.5)

    @staticmethod
    def fetch() -> Path:
        return install("trino", "--no-deps", TRINO)

    def has_started(self) -> bool:
        """Trino answers some seconds before it can scan a Hive table, so this scans one."""
        try:
            self.execute("create schema if not exists hive.colfs")
            self.execute("create table if not exists hive.colfs.started as select 1 as one")
            return self.execute("select sum(one) from hive.colfs.started") == "1"
        except (OSError, RuntimeError):
            return False

    def execute(self, sql: str) -> str | None:
        url, body, rows = f"{self.url}/v1/statement", sql.encode(), []
        while url:
            request = urllib.request.Request(url, body or None, {"X-Trino-User": "colfs"})
            with LOOPBACK.open(request, timeout=600) as response:
                answer = json.load(response)
            if "error" in answer:
                raise RuntimeError(answer["error"]["message"])
            rows += answer.get("data", [])
            url, body = answer.get("nextUri"), b""
        return str(rows[0][0]) if rows else None

    def create(self, table: str, kind: str, location: str, columns: list[str]) -> None:
        declared = f"hive.colfs.{table} ({self.listed(columns, '{} varbinary')})"
        stored = f"format = '{kind.replace('rcfile', 'rcbinary')}'"
        self.execute(f"create table {declared} with ({stored}, external_location = '{location}')")

    def digest(self, table: str, columns: list[str]) -> str | None:
        return self.execute(f"select checksum(row({self.listed(columns)})) from hive.colfs.{table}")


SQL_ENGINES: dict[str, type[Hive | Spark3 | Trino]] = {
    "hive": Hive,
    "spark3": Spark3,
    "trino": Trino,
}

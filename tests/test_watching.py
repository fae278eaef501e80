"""Live statistics, `top`, the metrics and the page."""

import getpass
import json
import os
import random
import re
import shlex
import subprocess
import time
from pathlib import Path
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tables
from harness import COLFS, ROOT, colfs, evict, get, refusal, rendered, repeating, report, wait_until

TABLE = '<img><svg> "t\\\x1b[2J\n'
SHOWN = '<img><svg> "t\\\\u{1b}[2J'
COLUMN = "</script><b>'\"&amp;\x07/*DATA*/"


@pytest.fixture
def watched(mount, source, tmp_path):
    """A mount with metrics, of an optimised table whose names are hostile."""
    rows = pq.read_table(tables.write(tmp_path / "rows")).rename_columns({"c003": COLUMN})
    file = source / TABLE / "a.parquet"
    file.parent.mkdir()
    pq.write_table(rows, file, row_group_size=4000, use_dictionary=False)
    mounted = mount("--metrics=0")
    path = mounted / TABLE / "a.parquet"
    for columns in [[COLUMN, "c040", "c110"]] * 3 + [["c020", "c090"]]:
        tables.query(path, columns, like=file)
    assert mounted.optimize("--force")["files_optimized"] == 1
    mounted.evict()
    tables.query(path, [COLUMN, "c040", "c110"], like=file)
    mounted.url = f"http://{mounted.status()['metrics']}"
    return mounted


def hop(path, gaps, times=9):
    """Reads pairs of pages that lie these distances apart, and some long runs. None twice."""
    starts = iter(random.Random(1).sample(range(9, 250), 241))
    with open(path, "rb", buffering=0) as file:
        for _ in range(times):
            for gap in gaps:
                start = next(starts) << 20
                os.pread(file.fileno(), 4096, start)
                os.pread(file.fileno(), 4096, start + 4096 + gap)
            os.pread(file.fileno(), 400 << 10, (next(starts) << 20) + (550 << 10))


GAPS = [256 << 10, 512 << 10, (4 << 20) + 8192, -(8 << 20) + 16384]


@pytest.fixture
def plain(disk):
    with disk.fast():
        (disk.path / "src").mkdir()
        (disk.path / "src/plain").write_bytes(random.randbytes(1 << 20) * 256)
    evict(disk.path / "src")
    return disk.path / "src"


def test_cold_reads_are_timed_by_distance_and_warm_ones_are_hits(disk, plain, mount):
    mounted, before = mount("--every-read", source=plain), disk.counters()
    hop(mounted / "plain", GAPS)
    cold = mounted.status()
    [device], counters = cold["devices"], cold["counters"]
    assert (counters["reads"], counters["seeks"], counters["cache_hits"]) == (81, 81, 0)
    moved = disk.counters()["read_bytes"] - before["read_bytes"]
    assert 9 * (8 * 4096 + (400 << 10)) <= counters["device_bytes"] <= moved
    assert device["kernel"]["name"].startswith("loop") and device["kernel"]["read_bytes"] >= moved

    # A busy machine can only add to these times. `scripts/seeks.py` measures how close they are.
    live = device["live"]
    forward = {seek["distance"]: seek["ms"] for seek in live["forward"]}
    assert forward[256 << 10] > 1.2 and forward[512 << 10] > 2.5 and live["backward"]["ms"] > 4.5
    assert live["bytes_per_second"] < 200e6

    hop(mounted / "plain", GAPS)
    warm = mounted.status()
    assert warm["devices"][0]["live"] == live
    gained = {name: warm["counters"][name] - counters[name] for name in counters}
    assert [gained[name] for name in ("reads", "cache_hits", "seeks", "device_bytes")] == [
        81,
        81,
        0,
        0,
    ]


def test_real_reads_correct_a_probed_model(disk, plain, mount):
    with disk.fast():
        mounted = mount(source=plain, probe=True)
        probed = wait_until(lambda: mounted.status()["seek_model"])["source"]["backward_ms"]
    hop(mounted / "plain", GAPS[-1:], times=60)
    wait_until(lambda: mounted.status()["seek_model"]["source"]["backward_ms"] > max(probed, 3))


def test_a_prefetch_is_used_or_wasted(optimized, wide, hot):
    offset, size = tables.chunks(wide)[0][hot[0]]
    with open(optimized / "t/a.parquet", "rb", buffering=0) as file:
        os.pread(file.fileno(), size, offset)
    wait_until(lambda: optimized.table()["counters"]["bytes_prefetch_wasted"])
    counters = optimized.table()["counters"]
    assert size <= counters["bytes_prefetch_used"] < size + 8192
    used_or_not = counters["bytes_prefetch_used"] + counters["bytes_prefetch_wasted"]
    assert counters["bytes_prefetched"] == used_or_not > 15 * size
    assert (counters["reads"], counters["cache_hits"], counters["seeks"]) == (1, 0, 1)


def test_metrics_pass_promtool_and_are_all_documented(watched):
    code, text = get(f"{watched.url}/metrics")
    assert code == 200 and watched.url.startswith("http://127.0.0.1:")
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    label = json.dumps(SHOWN + "\\n")
    assert f"colfs_table_files_optimized{{table={label}}} 1\n" in text
    documented = re.findall(r"`(colfs_\w+)`", (ROOT / "docs/metrics.md").read_text())
    assert set(re.findall(r"# TYPE (\w+)", text)) == set(documented)


def test_the_server_is_off_by_default_read_only_and_for_this_machine(watched, mount, tmp_path):
    assert get(f"{watched.url}/metrics", data=b"x")[0] == 405
    assert get(watched.url, method="HEAD", headers={"Content-Length": str(10**14)}) == (200, "")
    assert get(f"{watched.url}/../status")[0] == 404
    assert get(watched.url, headers={"Host": "elsewhere.invalid"})[0] == 403
    other = mount("--store", tmp_path / "store", at=tmp_path / "other")
    assert other.status()["metrics"] is None
    other.unmount()
    arguments = ["mount", watched.source, other.path, "--store", other.store, "--metrics"]
    assert "choose another --metrics" in refusal(*arguments, watched.status()["metrics"])
    assert "give a port" in refusal(*arguments, "everywhere")


def lit(page, strip):
    cells = page.find(f".//div[@class='{strip}']").iter("{http://www.w3.org/2000/svg}rect")
    return sorted("".join(c.itertext()).split(" (")[0] for c in cells if "lit" in c.get("class"))


def test_the_page_draws_itself_and_keeps_names_as_text(watched, tmp_path):
    page = rendered(watched.url, tmp_path / "profile")
    assert [h.text for h in page.iter("h3")] == [f"{SHOWN}\\u{{a}}"]
    assert page.find(".//dt").text == "Device time saved, last day"
    periods = [
        g for g in page.find(".//div[@class='history']").iter() if g.get("class") == "period"
    ]
    assert len(periods) >= 2 and all("without colfs" in "".join(g.itertext()) for g in periods)
    user, program = page.findall(".//section[@class='callers']//td")[:2]
    assert (user.text, program.text) == (
        getpass.getuser(),
        watched.status()["callers"][0]["program"],
    )
    assert "Nobody reads 115 columns" in page.find(".//p[@class='unread']").text
    assert page.find(".//img") is None and page.find(".//b") is None
    hottest = [COLUMN.replace("\x07", "\\u{7}"), "c040", "c110"]
    assert lit(page, "before") == hottest
    assert [title for title in lit(page, "after") if title != "the footer"] == hottest
    markup = ElementTree.tostring(page, encoding="unicode")
    assert markup.count('class="swap"') == 1 and 'class="model"' in markup
    assert f"{watched.table()['predicted_gain']:.2f}×" in markup

    saved = tmp_path / "report.html"
    colfs("report", watched.path, "--out", saved)
    watched.unmount()
    choose = "const s = document.querySelector('select'); s.selectedIndex = 1; s.onchange();"
    saved.write_text(f"{saved.read_text()}<script>{choose}</script>")
    page = rendered(saved.as_uri(), tmp_path / "profile")
    assert lit(page, "before") == lit(page, "after") == ["c020", "c090"]
    assert [
        e.get("href") or e.get("src") for e in page.iter() if {"href", "src"} & set(e.keys())
    ] == ["data:,"]


def test_the_page_stays_short_with_200_tables_and_finds_each(mount, source, tmp_path):
    like = tables.write(tmp_path / "like", columns=20, row_groups=1, rows=1000)
    for number in range(200):
        (source / f"db/table_{number}x").mkdir(parents=True)
        (source / f"db/table_{number}x/f").write_bytes(like.read_bytes())
    mounted, saved = mount("--budget=100%"), tmp_path / "report.html"
    assert mounted.optimize("--force")["files_optimized"] == 200
    colfs("report", mounted.path, "--out", saved)
    script = """const [root, search] = ['html', 'input'].map((tag) => document.querySelector(tag));
        document.title = [root.scrollHeight, root.scrollWidth - root.clientWidth];
        search.value = 'TABLE_177'; search.oninput();"""
    saved.write_text(f"{saved.read_text()}<script>{script}</script>")
    page = rendered(saved.as_uri(), tmp_path / "profile")
    height, overflow = map(int, page.find(".//title").text.split(","))
    assert height < 3000 and overflow == 0
    rows = page.findall(".//section[@class='tables']//tbody/tr")
    assert len(rows) == 200
    assert [row[0].text for row in rows if row.get("hidden") is None] == ["db/table_177x"]


def test_top_in_a_terminal(watched, tmp_path):
    def tmux(*arguments):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", tmp_path / "tmux", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def shows(*words):
        return wait_until(lambda: all(word in tmux("capture-pane", "-p") for word in words))

    top = shlex.join([COLFS, "top", str(watched.path), "--interval=100ms"])
    tmux("new-session", "-d", "-x", "150", "-y", "30", f"{top}; echo ended with $?; sleep 200")
    try:
        shows(
            "Saved",
            "by user and program",
            "Seeks timed",
            "1 layouts",
            "optimized",
            SHOWN,
            "</script><b>'\"&amp;\\u{7}",
        )
        shows("c020, c090")
        colfs("pause", watched.path)
        tmux("resize-window", "-x", "9", "-y", "2")
        time.sleep(0.3)
        tmux("resize-window", "-x", "80", "-y", "24")
        shows("Paused", "Hottest patterns")
        tmux("send-keys", "q")
        shows("ended with 0")
        assert "Hottest" not in tmux("capture-pane", "-p")
        tmux("new-window", f"exec {top}")
        shows("Hottest")
        process = Path("/proc") / tmux("display-message", "-p", "#{pane_pid}").strip()
    finally:
        tmux("kill-server")
    wait_until(lambda: not (process / "exe").exists(), seconds=20)


def test_top_without_a_terminal_prints_a_line_an_interval(optimized, wide, hot):
    flags = ["top", optimized.path, "--interval=300ms", "--count=3"]
    heading, *idle = [line.split() for line in colfs(*flags).stdout.splitlines()]
    assert [dict(zip(heading, line, strict=True))["reads/s"] for line in idle] == ["0"] * 3
    with repeating(lambda: tables.query(optimized / "t/a.parquet", hot, wide)):
        lines = [json.loads(line) for line in colfs(*flags, "--json").stdout.splitlines()]
    assert len(lines) == 3 and any(line["per_second"]["cache_hits"] for line in lines)
    assert report("report", optimized.path)["tables"][0]["patterns"][0]["columns"] == hot


def test_no_two_tables_share_a_name_or_a_label(mount, source):
    directories = [b"caf\xe8", b"caf\xe9", b"a\nb", b"a\\nb", b"t", b"t#2"]
    for directory in directories:
        tables.write(source / "new/f", columns=4, row_groups=1)
        os.rename(source / "new", bytes(source) + b"/" + directory)
    pq.write_table(pa.table({"other": [1]}), source / "t/g")
    mounted = mount("--metrics=0")
    status = mounted.optimize("--force")
    _, text = get(f"http://{status['metrics']}/metrics")
    assert len(set(re.findall(r"^colfs_table_patterns\{.*\}", text, re.MULTILINE))) == 7

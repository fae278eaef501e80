"""The rules that docs/design.md gives for the code's structure."""

import graphlib
import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CRATES = [ROOT / "src", *sorted(ROOT.glob("crates/*/src"))]
ITEM = re.compile(
    r"\s*(pub(\(\w+\))? (const |unsafe )?(fn|const|static)|(pub(\(\w+\))? )?(struct|enum|trait)"
    r"|pub(\(\w+\))? type) \w+|type \w+"
)


def code_of(path):
    """A file's text without its tests."""
    if path.name == "tests.rs":
        return ""
    return re.split(r"#\[cfg\(test\)\]\nmod tests \{", path.read_text())[0]


def imports(folder):
    """For each module in a folder, the others there that it names, itself or by a re-export."""
    graph = {path.stem: set() for path in folder.iterdir()}
    graph = {name: used for name, used in graph.items() if name not in ("lib", "main", "mod")}
    parents = [folder / "lib.rs", folder / "mod.rs", folder.with_suffix(".rs")]
    parent = code_of(next(filter(Path.exists, parents)))
    exports = re.findall(r"use (?:self::)?(\w+)::([^;]*);", parent)
    homes = {name: home for home, names in exports for name in re.findall(r"\w+", names)}
    homes |= {name: name for name in graph}
    src = next(src for src in CRATES if folder.is_relative_to(src))
    absolute = "::".join(["crate", *folder.relative_to(src).parts])
    for path in folder.rglob("*.rs"):
        parts = path.relative_to(folder).with_suffix("").parts
        if parts[0] in graph:
            relative = "::".join(["super"] * (len(parts) - (parts[-1] == "mod")))
            uses = rf"(?<!:)(?:{absolute}|{relative})::(\w+|\{{[^}}]*)"
            names = re.findall(
                r"\w+", " ".join(re.findall(uses, re.sub("//.*", "", code_of(path))))
            )
            graph[parts[0]] |= {homes.get(name) for name in names} & graph.keys() - {parts[0]}
    return graph


def test_no_modules_import_each_other():
    folders = {path.parent for src in CRATES for path in src.rglob("*.rs")}
    cycles = []
    for folder in folders:
        try:
            graphlib.TopologicalSorter(imports(folder)).prepare()
        except graphlib.CycleError as error:
            cycles.append(f"{folder.relative_to(ROOT)}: {error.args[1]}")
    assert not cycles, "\n".join(cycles)


def test_each_module_of_the_filesystem_uses_only_those_declared_before_it():
    order = re.findall(r"^mod (\w+);", (ROOT / "src/lib.rs").read_text(), re.M)
    graph = imports(ROOT / "src")
    assert "store" in graph["serve"]
    for module, used in graph.items():
        assert used <= set(order[: order.index(module)]), module


@pytest.mark.parametrize("crate", ["format", "plan", "workload"])
def test_a_pure_crate_does_no_io(crate):
    manifest = tomllib.loads((ROOT / f"crates/{crate}/Cargo.toml").read_text())
    forbidden = {"libc", "rustix", "fuser", "walkdir", "tempfile", "parquet"}
    forbidden |= {"colfs-system", "colfs-maintenance", "colfs-bench"}
    assert not forbidden & manifest["dependencies"].keys()
    for path in ROOT.glob(f"crates/{crate}/src/**/*.rs"):
        assert not re.search(r"std::(fs|net|process|env)\b", code_of(path)), path


def test_every_type_and_every_shared_item_has_a_doc():
    bare = []
    for path in (path for src in CRATES for path in src.rglob("*.rs")):
        lines = re.sub(r"(?ms)^ *#\[.*?\]$\n", "", code_of(path)).splitlines()
        for before, line in zip(["", *lines], lines, strict=False):
            if ITEM.match(line) and not before.lstrip().startswith("//"):
                bare.append(f"{path.relative_to(ROOT)}: {line.strip()}")
    assert not bare, "\n".join(bare)

"""A file within its size limit that would be costly to parse is refused first. Large valid files still open."""

import json
import tomllib
from pathlib import Path

import pytest
import torch
from support.commands import fails

import tilewright as tw
from tilewright.core import Policy, Spec
from tilewright.files import read_text
from tilewright.runtime.formats import bundle, records, workload
from tilewright.targets import SM90

PROFILE = 'format = "tilewright target"\nversion = 1\nname = "acme"\n'
WORKLOAD = '{"format": "tilewright workload", "version": 1, "calls": [%s]}'


@pytest.mark.parametrize(
    "line",
    [
        "%s = 1",
        "[%s]",
        "[[%s]]",
        "x = {%s = 1}",
        '"#".%s = 1',
        'x = {a = """\n#""", %s = 1}',
        'x = {a = "\\"#", %s = 1}',
    ],
)
@pytest.mark.parametrize("part", ["a", '"a"', " 'a' "])
def test_a_long_dotted_key_never_reaches_the_parser(line, part, tmp_path, monkeypatch):
    (path := tmp_path / "chip.toml").write_text(PROFILE + line % ".".join([part] * (60_000 // (len(part) + 1))))
    monkeypatch.delattr(tomllib, "loads")
    with pytest.raises(ValueError, match="a dotted key is nested too deeply"):
        tw.target(path)


def test_dots_in_a_comment_and_many_short_dotted_keys_are_read(tmp_path):
    keys = "".join(f"tile_warps.{size} = 4  # it's 1.2.3\n" for size in range(1, 500))
    (path := tmp_path / "chip.toml").write_text(f"{PROFILE}# {'a.' * 20_000}\n{keys}")
    assert len(tw.target(path).pointwise.tile_warps) == 499


@pytest.mark.parametrize("item", ["[]", "{}", "[[[]]]", "0", '""', "null", '{"":[]}', '"a:",[]', "[]" + " " * 16])
@pytest.mark.parametrize("place", ["%s", '{"op": "add", "args": [%s]}'])
def test_a_flood_of_values_never_reaches_the_parser(item, place, monkeypatch):
    text = WORKLOAD % (place % (f"{item}," * (63 * 2**20 // (len(item) + 1)) + "0"))
    monkeypatch.delattr(json, "loads")
    with pytest.raises(ValueError, match="far more values than its records could hold"):
        workload.parse(text)


def test_each_command_and_a_bundle_refuse_it(tmp_path):
    (path := tmp_path / "bundle.json").write_text(WORKLOAD % ("[]," * 2**21 + "[]"))
    for command in (["tune", "--device", "cpu"], ["compile", "--target", "sm90"]):
        assert "far more values" in fails(*command, path)
    with pytest.raises(ValueError, match="far more values"):
        bundle.Bundle(tmp_path, SM90)


@pytest.mark.parametrize("rank", [0, 2, 64])
@pytest.mark.parametrize("tensors", [1, 1000])
def test_the_densest_recording_of_the_largest_size_passes_even_without_spaces(rank, tensors):
    x = Spec(0, torch.int8, (1,) * rank, (1,) * rank)
    line = workload.encode(workload.Call("mm", ((x,) * tensors, (0,)), Policy())).replace(" ", "")
    assert len(workload.parse(workload.document([line]))) == 1
    records._require_plausible(workload.document([line] * (workload.MOST_BYTES // (len(line) + 2))))


@pytest.mark.parametrize(
    "call", ['{"op": "%s", "args": []}', '{"op": "mm", "args": [], "policy": {"pins": {"%s": 1}}}']
)
def test_a_huge_name_is_neither_searched_for_nor_printed(call):
    with pytest.raises(ValueError, match=r"has 1,000,000 characters, and the limit is 4,096$"):
        workload.parse(WORKLOAD % (call % ("ab" * 500_000)))


def test_a_bundle_reads_each_file_once_and_refuses_huge_metadata(tmp_path, monkeypatch):
    def naming(content):
        (folder / (name := f"{bundle.checksum(content)}.json")).write_bytes(content)
        kernels = {str(key): {"metadata": name, "binary": name} for key in range(100)}
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"kernels": kernels}))

    bundle.write(folder := tmp_path / "bundle", SM90, {})
    manifest, reads, read_bytes = folder / "bundle.json", [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: reads.append(path) or read_bytes(path))
    naming(b"{}")
    bundle.Bundle(folder, SM90)
    assert len(reads) == 1
    naming(b"[" + b"[]," * 2**20 + b"[]]")
    with pytest.raises(ValueError, match="missing or damaged"):
        bundle.Bundle(folder, SM90)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_every_encoding_and_line_end_gives_the_same_text(encoding, mark, line_end, tmp_path):
    (path := tmp_path / "text").write_bytes(f"{mark}Größe{line_end}8,8,8{line_end}".encode(encoding))
    assert read_text(path, 100) == "Größe\n8,8,8\n"


def test_a_binary_file_is_no_shape_list(tmp_path):
    (path := tmp_path / "shapes.xlsx").write_bytes(b"PK\x03\x04\x14\x00\n8,8,8\n")
    assert "save it as CSV" in fails("tune", path, "--device", "cpu")

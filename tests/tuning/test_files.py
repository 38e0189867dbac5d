"""What holds for every kind of file that Tilewright reads."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from support.commands import fails

import tilewright as tw
from tilewright.aot import dry_run
from tilewright.core import Policy, Spec
from tilewright.files import read_text
from tilewright.operators import library
from tilewright.runtime.formats import bundle, workload
from tilewright.targets import SM90
from tilewright.tuning import shape_list

SAMPLES = Path(__file__).parent / "samples"
PROFILE = SAMPLES.parent.parent / "targets/samples/profile-v1.toml"


@pytest.fixture
def manifest(tmp_path):
    bundle.write(tmp_path / "bundle", SM90, {}, ["abc"])
    return tmp_path / "bundle/bundle.json"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_with_blank_rows_and_capitals(tmp_path, manifest, encoding):
    def save(path, text):
        path.write_bytes(text.replace("\n", "\r\n\r\n").encode(encoding))

    text = (SAMPLES / "workload-v1.json").read_text()
    save(tmp_path / "calls.json", re.sub(r'"[^":]*"', lambda string: string[0].upper(), text))
    assert workload.parse(read_text(tmp_path / "calls.json", 2**20)) == workload.parse(text)
    save(manifest, re.sub(r'"\w*":', lambda key: key[0].upper(), manifest.read_text()))
    assert bundle.Bundle(manifest.parent, SM90)._oversized == {"abc"}


def test_a_title_over_json_or_toml_is_refused_by_line(tmp_path, manifest):
    for source in (SAMPLES / "workload-v1.json", PROFILE):
        (tmp_path / source.name).write_text("Our model\n" + source.read_text())
    manifest.write_text("Our model\n" + manifest.read_text())
    assert "line 1: not valid JSON" in fails("tune", tmp_path / "workload-v1.json", "--device", "cpu")
    with pytest.raises(ValueError, match=r"not valid TOML.*line 1"):
        tw.target(tmp_path / PROFILE.name)
    with pytest.raises(ValueError, match=r"bundle\.json: line 1: not valid JSON"):
        bundle.Bundle(manifest.parent, SM90)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("cores = 12", "CORES = 0", "line 11: cores must be"), ("max_tile", "max_tiles", "line 18: there is no key")],
)
def test_a_profiles_bad_key_is_named_with_its_line(tmp_path, old, new, message):
    (path := tmp_path / "chip.toml").write_text(PROFILE.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        tw.target(path)


def test_a_huge_file_is_refused_without_being_read(tmp_path, manifest):
    def huge(path):
        path.touch()
        os.truncate(path, 2**40)  # it is sparse, and would not fit in memory
        return path

    for command in (["tune", "--device", "cpu"], ["compile", "--target", "sm90"]):
        assert "over the limit of 65,536 KiB" in fails(*command, huge(tmp_path / "calls.json"))
    with pytest.raises(ValueError, match="over the limit of 64 KiB"):
        tw.target(huge(tmp_path / "chip.toml"))
    kernels = {"key": {"metadata": huge(manifest.with_name("0" * 64 + ".json")).name}}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"kernels": kernels}))
    with pytest.raises(ValueError, match="missing or damaged"):
        bundle.Bundle(manifest.parent, SM90)
    with pytest.raises(ValueError, match="over the limit of 65,536 KiB"):
        bundle.Bundle(huge(manifest).parent, SM90)


def test_code_in_any_word_of_a_file_is_never_run_and_reaches_no_kernel(tmp_path, manifest, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "open('was_run'+'','w')"

    def with_code(text, word):
        """`text` once for each of its words, with `code` in that word's place."""
        return [f'{text[: match.start()]}"{code}"{text[match.end() :]}' for match in re.finditer(word, text)]

    def launches(calls):
        return [getattr(dry_run.plan(call, SM90).plan, "launches", ()) for call in calls]

    def read_profile(text):
        Path("chip.toml").write_text(text)
        return vars(tw.target("chip.toml"))

    def read_bundle(text):
        manifest.write_text(text)
        return bundle.Bundle(manifest.parent, SM90)._files

    x = Spec(0, torch.float32, (8,), (1,))
    calls = workload.parse((SAMPLES / "workload-v1.json").read_text())[:-1]
    calls += [workload.Call("gelu", (x, "tanh"), Policy()), workload.Call("div.Tensor_mode", (x, x, "floor"), Policy())]
    string, accepted = r'"[^"]*"', 0
    for read, texts in [
        (
            lambda text: launches(workload.parse(text)),
            with_code(workload.document(map(workload.encode, calls)), string),
        ),
        (
            lambda text: launches(shape_list.parse(text, "bf16").calls.values()),
            with_code((SAMPLES / "shapes-v1.csv").read_text(), r"[^,\n]+"),
        ),
        (read_profile, with_code(PROFILE.read_text(), string)),
        (read_bundle, with_code(manifest.read_text(), string)),
    ]:
        for text in texts:
            with suppress(ValueError):
                assert "was_run" not in repr(read(text)), text
                accepted += 1
    assert accepted and not Path("was_run").exists()


def test_an_operators_name_is_reduced_to_a_word():
    overload = library.Operator("f(); import os", "(Tensor x) -> Tensor", lambda p, x: x, torch.empty_like).overload
    assert overload.name() == "tilewright::fxxxximportxos"

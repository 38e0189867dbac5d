"""Targets by name, by file, by entry point and by detection."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.docs import PAGES, fragments

import tilewright as tw
from tilewright.compiler import driver
from tilewright.targets import INTERPRETER, NAMED, SM90, VENDORS, Chip, detection, for_chip, for_interpreter

SAMPLE = Path(__file__).parent / "samples" / "profile-v1.toml"
HEADER = 'format = "tilewright target"\nversion = 1\nname = "chip"\n'
H200 = Chip("cuda", 90, "cuda", 132, 32, 232_448)


@pytest.fixture(autouse=True)
def no_override(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_TARGET", raising=False)


def written(folder, text, encoding="utf-8"):
    (folder / "chip.toml").write_bytes(text.encode(encoding))
    return folder / "chip.toml"


def test_names():
    architectures = "sm80 sm86 sm89 sm90 sm100 sm120 gfx90a gfx942 gfx950 gfx1100 gfx1201 gfx1250"
    architectures += " sm75 sm103 sm121 gfx1151"
    assert {target.name for target in NAMED.values()} == set(architectures.split())
    assert tw.target("H100") is tw.target("sm_90") is SM90
    assert tw.target("MI455X").arch == "gfx1250" and tw.target("Moore Threads").device_type == "musa"
    with pytest.raises(ValueError, match=r"no target 'h900'.*ascend"):
        tw.target("h900")
    with pytest.raises(TypeError, match="not 90"):
        tw.target(90)


@pytest.mark.parametrize(
    ("name", "tile", "programs", "warps", "warps_by_tile", "key", "lacks"),
    [
        ("metax", 2048, 65_536, 16, [4, 4, 8], "CUDA", ""),
        ("hygon", 2048, 65_536, 16, [4, 4, 8], "CUDA", ""),
        ("cambricon", 8192, 32, 32, [1, 1, 1], "PrivateUse1", "float64"),
        ("moorethreads", 512, 2**31 - 1, 32, [4, 4, 4], "PrivateUse1", "float64"),
        ("kunlunxin", 512, 65_536, 32, [4, 4, 4], "CUDA", "float64"),
        ("ascend", 512, 48, 32, [4, 4, 4], "PrivateUse1", "float64"),
        ("tsingmicro", 4096, 16, 1, [1, 1, 1], "PrivateUse1", "float64 int64 uint64"),
        ("enflame", 4096, 12, 4, [4, 4, 4], "PrivateUse1", "float64 int64 uint64"),
        ("sunrise", 512, 65_536, 32, [4, 4, 4], "PrivateUse1", "float64 int64 uint64 bfloat16"),
        ("unknown", 512, 65_536, 32, [4, 4, 4], "PrivateUse1", ""),
    ],
)
def test_vendors(name, tile, programs, warps, warps_by_tile, key, lacks):
    target = tw.target(name)
    assert (target.pointwise.max_tile, target.max_grid[0], target.max_warps) == (tile, programs, warps)
    assert [target.pointwise.fit(rows, 1)[1] for rows in (512, 1024, 2048)] == warps_by_tile
    assert target.dispatch_key == key and target.missing_dtypes == {getattr(torch, x) for x in lacks.split()}
    assert not (target.has_tma or target.dependent_launch or target.gemm.has_tf32 or target.gemm.compiler_options)


def test_the_docs_list_every_target():
    assert not [name for name in NAMED | VENDORS if f"`{name}`" not in PAGES["docs/reference/targets.md"]]


def test_the_docs_profile_loads(tmp_path):
    assert tw.target(written(tmp_path, fragments("docs/guides/new-chip.md", "toml")[0])).max_warps == 4


def test_the_sample_of_version_1():
    target = tw.target(SAMPLE)
    assert (target.name, target.backend, target.arch, target.device_type) == ("acme-1", "acme", "a1", "acme")
    assert (target.cores, target.max_grid, target.max_warps, target.shared_bytes) == (12, (12, 1, 1), 1, 49_152)
    assert (target.warp_size, target.nominal_warp_size) == (32, 1)
    assert target.missing_dtypes == {torch.float64, torch.int64, torch.uint64}
    assert target.pointwise.fit(4096, 4) == (256, 1) and not target.pointwise.transposes
    assert tw.gemm.plan(512, 512, 512, torch.float16, target=str(SAMPLE)).num_warps == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_in_capitals(tmp_path, encoding):
    text = SAMPLE.read_text().upper().replace("FALSE", "false").replace("\n", "\r\n")
    assert vars(tw.target(written(tmp_path, text, encoding))) == vars(tw.target(SAMPLE))


def test_a_profile_keeps_the_rest_of_its_base(tmp_path):
    target = tw.target(written(tmp_path, HEADER + 'base = "H100"\ncores = 78'))
    assert vars(target) == vars(SM90) | {"name": "chip", "cores": 78}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lacks format"),
        (HEADER.replace("1", "2") + "novelty = 1", "has version 2"),
        (HEADER.replace("version = 1", ""), "version is missing"),
        (HEADER.replace('name = "chip"', ""), "name is missing"),
        (HEADER.replace("chip", "H100"), "name must be one that no built-in"),
        (HEADER.replace("chip", "../up"), "name must be a word"),
        (HEADER + "max_wraps = 4", "no key 'max_wraps'; did you mean 'max_warps'"),
        (HEADER + "cores = 4\nCORES = 8", "cores is given twice"),
        (HEADER + "cores = true", "cores must be an integer"),
        (HEADER + 'cores = "2 + 2"', "cores must be an integer"),
        (HEADER + "max_warps = 3", "max_warps must be a power of two"),
        (HEADER + "max_tile = 16", "max_tile must be a power of two from 256"),
        (HEADER + "max_grid = [12]", "max_grid must be three sizes"),
        (HEADER + "max_grid = [12, 0, 1]", r"max_grid\[1\] must be"),
        (HEADER + 'missing_dtypes = ["fp128"]', "each of missing_dtypes must be one of"),
        (HEADER + "tile_warps = { 2048 = 8 }", "tile_warps must be"),
        (HEADER + "tile_warps = { 1 = 3 }", r"tile_warps\.1 must be"),
        (HEADER + 'base = "ascent"', "base must be.*did you mean 'ascend'"),
        (HEADER + 'base = "sm90"\narch = 80', "arch cannot change"),
        (HEADER + "cores =", "not valid TOML"),
        (HEADER + "cores = " + "[" * 5000, "nested too deeply"),
        (HEADER + "#" * 70_000, "over the limit of 64 KiB"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_profile_is_named_with_its_key(tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"chip\.toml: .*{message}"):
        tw.target(written(tmp_path, text))


def test_rdna_has_the_count_that_hip_reports():
    assert [tw.target(card).cores for card in ("RX 7900 XTX", "RX 9070 XT", "Radeon 8060S")] == [48, 32, 20]


@pytest.mark.parametrize("name", ["sm75", "t4", "gfx1151"])
def test_a_profile_keeps_a_name_that_was_free_in_the_first_release(name, tmp_path, monkeypatch):
    assert tw.target(name).cores != 12
    path = written(tmp_path, SAMPLE.read_text().replace("acme-1", name))
    (info := tmp_path / "acme-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[tilewright.targets]\n{name} = chip_{name}:PATH\n")
    (tmp_path / f"chip_{name}.py").write_text(f"PATH = {str(path)!r}")
    monkeypatch.syspath_prepend(tmp_path)
    assert tw.target(path).cores == tw.target(name).cores == 12


def test_one_triton_installed_over_another_is_named(tmp_path, monkeypatch):
    def install(name, file):
        (tmp_path / f"{name}.dist-info").mkdir()
        (tmp_path / f"{name}.dist-info/RECORD").write_text(f"{name}.dist-info/RECORD,,\n{file},sha256=0,1\n")
        detection.warn_of_mixed_triton.cache_clear()

    monkeypatch.setattr(detection, "find_spec", lambda name: SimpleNamespace(origin=tmp_path / "triton/__init__.py"))
    install("triton_rocm-3.6.0", "triton/__init__.py")
    install("torch-2.13.0", "torch/_inductor/triton/__init__.py")
    tw.enable(device="cpu", include="neg")  # a warning would be an error
    install("triton-3.9.0", "triton/__init__.py")
    with pytest.warns(RuntimeWarning, match=r"installed by triton-3\.9\.0 and triton_rocm-3\.6\.0"):
        tw.enable(device="cpu", include="neg")

    detection.warn_of_mixed_triton.cache_clear()
    monkeypatch.setattr(driver, "_chip", lambda device: Chip("cuda", 90, "cuda"))
    with pytest.warns(RuntimeWarning, match="one over the other"):  # as for a user of `tw.nn` alone
        driver.detect(torch.device("cuda", 0))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"cannot read the target profile .*absent\.toml"):
        tw.target(str(tmp_path / "absent.toml"))


def test_entry_points(tmp_path, monkeypatch):
    (info := tmp_path / "acme-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[tilewright.targets]\nacme-1 = acme_chips:ONE\nbroken = acme_chips:TWO\n")
    (tmp_path / "acme_chips.py").write_text(f"ONE = {str(SAMPLE)!r}")
    monkeypatch.syspath_prepend(tmp_path)
    assert tw.target("ACME 1").max_grid == (12, 1, 1)
    with pytest.raises(ValueError, match="entry point broken = 'acme_chips:TWO'"):
        tw.target("broken")
    with pytest.warns(RuntimeWarning, match="skips the entry point broken"):
        found = [for_chip(chip) for chip in (Chip("acme", "A1", "acme", 99), Chip("acme", "a2", "acme", 99), H200)]
    assert [(target.name, target.cores) for target in found] == [("acme-1", 12), ("acme-a2", 99), ("sm90", 132)]


@pytest.mark.parametrize("target", dict.fromkeys((NAMED | VENDORS).values()), ids=lambda target: target.name)
def test_a_chip_is_detected_as_its_profile(target):
    sizes = target.cores, target.warp_size, target.shared_bytes
    chip = Chip(target.backend, target.arch, target.device_type, *sizes, "hygon" if target.name == "hygon" else None)
    assert vars(for_chip(chip)) == vars(target)


@pytest.mark.parametrize(
    ("backend", "device_type", "hcu", "vendor"),
    [
        ("maca", "cuda", False, "metax"),
        ("xpu", "cuda", False, "kunlunxin"),
        ("xpu", "xpu", False, "unknown"),
        ("hip", "cuda", False, "amd"),
        ("hip", "cuda", True, "hygon"),
    ],
)
def test_detection_asks_triton_and_torch(monkeypatch, backend, device_type, hcu, vendor):
    active = SimpleNamespace(
        get_current_target=lambda: SimpleNamespace(backend=backend, arch="gfx936", warp_size=0),
        utils=SimpleNamespace(get_device_properties=lambda index: {"multiprocessor_count": 7}),
    )
    monkeypatch.setattr(driver, "driver", SimpleNamespace(active=active))
    monkeypatch.setattr(driver, "backends", {backend: None})
    if hcu:
        monkeypatch.setattr(torch, "__hcu_version__", "1", raising=False)
    target = driver.detect(torch.device(device_type, 0))
    assert (target.vendor, target.cores, target.warp_size, target.nominal_warp_size) == (vendor, 7, 32, 0)


def test_an_nvidia_card_is_detected_without_tritons_driver(monkeypatch):
    card = SimpleNamespace(
        major=9, minor=0, multi_processor_count=132, warp_size=32, shared_memory_per_block_optin=232_448
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(driver, "driver", None)
    assert vars(driver.detect(torch.device("cuda", 0))) == vars(SM90)


def test_a_grid_may_follow_the_devices_cores():
    assert for_chip(Chip("mlu", 592, "mlu", cores=48)).max_grid == (48, 1, 1)


def test_the_environment_overrides_limits_and_not_what_is_compiled_for(monkeypatch):
    assert for_interpreter() is INTERPRETER
    monkeypatch.setenv("TILEWRIGHT_TARGET", "Enflame")
    target = for_chip(H200)
    assert (target.backend, target.arch, target.max_grid, target.has_tma) == ("cuda", 90, (12, 1, 1), False)
    assert for_interpreter().interpreted and for_interpreter().max_grid == (12, 1, 1)
    monkeypatch.setenv("TILEWRIGHT_TARGET", "a100")
    with pytest.raises(ValueError, match="TILEWRIGHT_TARGET names sm80, and this chip is cuda 90"):
        for_chip(H200)
    monkeypatch.setenv("TILEWRIGHT_TARGET", "h900")
    with pytest.raises(ValueError, match="TILEWRIGHT_TARGET: there is no target 'h900'"):
        tw.enable(device="cpu")


@pytest.mark.parametrize("name", VENDORS)
def test_the_cross_compiler_refuses_another_vendor_by_name(name):
    with pytest.raises(ValueError, match=f"cannot compile for {name}"):
        tw.compile(torch.neg, torch.empty(8), target=name)

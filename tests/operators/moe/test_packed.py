import pytest
import torch
from support import DEVICE, randn, tensor

from tilewright.moe import MXFP4, BlockFP8


def one_block(*values):
    return tensor([[[*values] + [0.0] * (32 - len(values))]])


def test_mxfp4_reads_gpt_osss_layout():
    blocks = torch.full((1, 1, 3, 16), 0xF1, dtype=torch.uint8, device=DEVICE)
    weight = MXFP4(blocks, tensor([[[128, 255, 0]]], torch.uint8)).dequantize(torch.float64)[0, 0]
    assert weight[:2].tolist() == [1, -12]
    assert weight[32:64].isnan().all()
    assert weight[64:66].tolist() == [2.0**-128, -6 * 2.0**-127]


@pytest.mark.parametrize("scale", [1.0, -(2.0**-20), 2.0**125, 2.0**-126])
def test_mxfp4_rounds_ties_to_even_and_saturates(scale):
    packed = MXFP4.quantize(one_block(0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7.9, 0.26, 2.51) * scale)
    assert torch.equal(packed.dequantize(torch.float32), one_block(0, 1, 1, 2, 2, 4, 4, 6, 0.5, 3) * scale)


def test_mxfp4_keeps_what_it_can_hold():
    blocks = torch.randint(256, (3, 5, 2, 16), dtype=torch.uint8, device=DEVICE)
    blocks[..., 0] = 0x07  # the peak that makes the scale the one given
    packed = MXFP4(blocks, torch.randint(100, 140, (3, 5, 2), dtype=torch.uint8, device=DEVICE))
    assert all(map(torch.equal, MXFP4.quantize(packed.dequantize().mT.contiguous().mT), packed))


def test_block_fp8_scales_each_block_by_its_own_peak():
    weight = randn(2, 130, 200)
    weight[1, 128:, 128:] *= 1e-6
    values, scales = packed = BlockFP8.quantize(weight)
    assert (values.dtype, scales.dtype, scales.shape) == (torch.float8_e4m3fn, torch.float32, (2, 2, 2))
    torch.testing.assert_close(scales[1, 1, 1], weight[1, 128:, 128:].abs().max() / 448, rtol=1e-6, atol=0)
    restored = packed.dequantize(torch.float32)
    assert torch.equal(restored[1, 128:, :128], values[1, 128:, :128].float() * scales[1, 1, 0])
    torch.testing.assert_close(restored, weight, rtol=1 / 16, atol=1e-4)


@pytest.mark.parametrize("packing", [MXFP4, BlockFP8])
@pytest.mark.parametrize("spoiler", [torch.nan, torch.inf])
def test_zeros_stay_zero_and_a_value_that_is_not_finite_spoils_only_its_block(packing, spoiler):
    weight = torch.zeros(1, 1, 256, device=DEVICE)
    weight[0, 0, 3] = spoiler
    restored = packing.quantize(weight).dequantize()[0, 0]
    assert restored[:32].isnan().all() and not restored[128:].any()


@pytest.mark.parametrize("packing", [MXFP4, BlockFP8])
@pytest.mark.parametrize("shape", [(0, 4, 32), (2, 0, 32), (2, 4, 0)])
def test_empty_weights(packing, shape):
    assert packing.quantize(randn(*shape)).dequantize().shape == shape


@pytest.mark.parametrize("packing", [MXFP4, BlockFP8])
def test_bad_input_is_named(packing):
    data, scales = packing.quantize(randn(2, 4, 32))
    with pytest.raises(ValueError, match=r"\[E, N, K\], not \[4, 32\]"):
        packing.quantize(randn(4, 32))
    with pytest.raises(TypeError, match=r"not torch\.int32"):
        packing.quantize(randn(2, 4, 32).int())
    with pytest.raises(ValueError, match=r"needs .* not \[2, 4"):
        packing(data, scales[:1]).dequantize()
    with pytest.raises(TypeError, match="scales must be a tensor of"):
        packing(data, scales.half()).dequantize()


def test_mxfp4_needs_whole_blocks():
    with pytest.raises(ValueError, match=r"multiple of 32, not \[2, 4, 48\]"):
        MXFP4.quantize(randn(2, 4, 48))

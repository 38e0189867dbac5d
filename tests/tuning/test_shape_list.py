from pathlib import Path

import pytest
import torch
from support.commands import fails

from tilewright import files
from tilewright.aot import dry_run
from tilewright.kernels.gemm import Layout, Problem
from tilewright.targets import SM90
from tilewright.tuning import shape_list

BF16 = (torch.bfloat16, torch.bfloat16)


def _problems(path):
    calls = shape_list.parse(files.read_text(path, 2**20), "bf16").calls
    return [dry_run.plan(call, SM90).problems[0] for call in calls.values()]


def test_the_sample_opens():
    assert _problems(Path(__file__).parent / "samples/shapes-v1.csv") == [
        Problem(1, 4096, 4096, *BF16),
        Problem(512, 64, 128, torch.float16, torch.float16, 8, Layout.K_MAJOR, Layout.LINE_MAJOR),
        Problem(
            256, 256, 1024, torch.float32, torch.float32, 1, Layout.LINE_MAJOR, Layout.LINE_MAJOR, low_precision=True
        ),
        Problem(128, 256, 512, torch.float8_e4m3fn, torch.bfloat16),
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("M,N,K\n8,4096,64\n16,32,128", "utf-8"),
        ("m,n,k\r\n8,4096,64\r\n16,32,128\r\n", "utf-8-sig"),
        ("M\tN\tK\r\n8\t4,096\t64\r\n16\t32\t128\r\n", "utf-16"),
        ("M\tN\tK\r8\t4096\t64\r16\t32\t128\r", "utf-16-be"),
        ("Größen, Mai, 2026;;\n;;\nK ; m ; N\n64;8;4096\n\n;;\n128;16;32,0\n", "cp1252"),
        ("sep=;\nM;N;K;\n8;4096;64;\n16;32;128;\n", "utf-8"),
        ('layer,"M (rows)",N,K,Data Type\n"up, gate",8,"4,096",64.0,BFloat16\n"two\nlines",16,32,128,\n', "utf-8"),
        ("8,4096,64\n16,32,128,nt,torch.bfloat16\n", "utf-8"),
        ("Shapes of Llama 3\n# decode\n8, 4096, 64\n16, 32, 128\n", "utf-8"),
        ("# K,M,N\n64,8,4096\n128,16,32\n", "utf-8"),
        ("# N,M,K\n4096 8 64\n32 16 128\n", "utf-8"),
        ("#;M;N;K\n1;8;4096;64\n2;16;32;128\n", "utf-8"),
        ("# sizes are M, N, K\n8,4096,64\n16,32,128\n", "utf-8"),
        ("Sizes: M, N, K\nLlama,3,70\n2026\nK,M,N\n64,8,4096\n128,16,32\n", "utf-8"),
        ("Prefill, decode, training\nM N K\n8 4096 64\n16 32 128\n", "utf-8"),
        ("M   N     K\n8   4096  64\n16  32    128\n", "utf-8"),
    ],
)
def test_every_way_of_saving_reads_the_same(tmp_path, text, encoding):
    (path := tmp_path / "shapes.csv").write_bytes(text.encode(encoding))
    assert _problems(path) == [Problem(8, 4096, 64, *BF16), Problem(16, 32, 128, *BF16)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no shapes"),
        (b"M,N,K\n", "holds no shapes"),
        (b"M,N,dtype\n1,2,bf16", "line 1: the header has no column for K"),
        (b"M,N,K,m\n1,2,3,4", "line 1: the header has more than one column for M"),
        (b"M,N,K\n\n8,8,8\n8,8", "line 4: K is missing"),
        (b"M,N,K\n8,4,096,64", "line 2: there are 4 cells"),
        (b"8,8,x\n8,8,8", "line 1: K must be a whole number"),
        (b"4k,4k,4k\n8,8,8", "line 1: M must be a whole number"),
        (b"4.096;4.096;4.096\n8;8;8", "line 1: M must be a whole number"),
        (b"8x16x32\n8x8x8", "line 1: M must be a whole number"),
        (b"8,8,8\nM,N,K\n8,8,8", "line 2: M must be a whole number"),
        (b"8,,8\n8,8,8", "line 1: N is missing"),
        (b"M;N;K\n8;4.096;8", "line 2: N must be a whole number"),
        (b"M,N,K\n0,8,8", "line 2: M must be a whole number from 1"),
        (b"M,N,K\n8,8,2**3", "not '2**3'"),
        (b"M,N,K\n8,8,99999999999", "line 2: K must be"),
        (b"M,N,K\n4.10E+03,8,8", "line 2: M must be a whole number"),
        (b"name,M,N,K\nup,8,8,8\ndown,8,8,8\nTotal,16,16,16", "line 4: 'Total' looks like a row of totals"),
        (b"4,8,8,8", "line 1: with no header"),
        (b"M,N,K,dtype\n8,8,8,int8", "line 2: there is no product of int8"),
        (b"M,N,K,dtype\n8,8,8,bf17", "line 2: there is no dtype 'bf17'"),
        (b"M,N,K,layout\n8,8,8,row", "line 2: the layout must be"),
        (b'M,N,K,name\n8,8,8,"up\n8,8,16,down\n', "line 2: a quote is never closed"),
        (b"PK\x03\x04....", "save it as CSV"),
        pytest.param(b"8,8,8\n" * 10_001, "the limit is 10,000", id="rows"),
        pytest.param(b"8,8,8\n" * 200_000, "over the limit of 1,024 KiB", id="bytes"),
    ],
)
def test_a_bad_list_is_refused_by_line_and_cause(tmp_path, store, content, message):
    (path := tmp_path / "shapes.csv").write_bytes(content)
    output = fails("tune", path, "--device", "cpu")
    assert str(path) in output and message in output and not store.folder.exists()

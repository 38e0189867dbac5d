"""The commands and their options. Each imports its work only when it runs, so that `--help` is instant."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tilewright import startup
from tilewright.bench import catalogue
from tilewright.models.on_load import patch_on_load

app = typer.Typer(
    help="PyTorch's operators, written once in Triton.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode="markdown",
    pretty_exceptions_enable=False,
)


class Mode(StrEnum):
    fast = "fast"
    all = "all"


ModeOption = Annotated[Mode, typer.Option(help="fast leaves PyTorch the calls where it is quicker; all takes them.")]
Script = Annotated[str, typer.Argument(help="A Python file or, with -m, a module.")]
ModuleOption = Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")]
ScriptArguments = Annotated[list[str] | None, typer.Argument(help="Passed to the script.")]
IncludeOption = Annotated[list[str] | None, typer.Option(help="Serve only this operator. Repeatable.")]
ExcludeOption = Annotated[list[str] | None, typer.Option(help="Leave this operator to PyTorch. Repeatable.")]
DeviceOption = Annotated[str | None, typer.Option(help="cpu uses Triton's interpreter.")]
PatchOption = Annotated[bool, typer.Option("--patch", help="Also patch every transformers model that it loads.")]


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Errors of set-up and input need their message, and not our traceback."""
    try:
        yield
    except (ValueError, RuntimeError, OSError, ImportError) as error:
        typer.echo(f"tilewright: {error}", err=True)
        raise typer.Exit(1) from error


def _require_script(script: str, is_module: bool) -> None:
    if not is_module and (Path(script).is_dir() or not Path(script).exists()):
        raise typer.BadParameter(f"there is no file {script}; to run a module, pass -m")


@app.command()
def demo(
    model: Annotated[
        str | None, typer.Option(metavar="NAME_OR_FOLDER", help="A pretrained transformers text model.")
    ] = None,
) -> None:
    """Run a small transformer with and without Tilewright, and compare.

    If transformers is installed, it then shows what `tw.patch` does for `generate`. With `--model`, it compares only
    that model's forward pass.
    """
    from tilewright.cli.demo import show_demo

    with _plain_errors():
        show_demo(model)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Script,
    args: ScriptArguments = None,
    is_module: ModuleOption = False,
    mode: ModeOption = Mode.fast,
    include: IncludeOption = None,
    exclude: ExcludeOption = None,
    device: DeviceOption = None,
    record: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the distinct calls as a workload.")] = None,
    patch: PatchOption = False,
    count_unserved: Annotated[
        bool, typer.Option("--count-unserved", help="Also report the device operators that Tilewright lacks.")
    ] = False,
) -> None:
    """Run a script unchanged with Tilewright on, then print the report to stderr.

    The exit code is the script's. Every Python process that the script starts has the switch on too, but the report
    and `--record` cover only the script's own process.

    `--record` writes each distinct call, declined ones included, and no tensor's values. The file is replaced
    atomically at exit and a second after any new call, so a killed script loses only its last second. A path that
    cannot be written, or that holds something other than a workload, is refused before the script starts.
    """
    _require_script(script, is_module)
    from tilewright.cli.run import record_until_exit, run_script
    from tilewright.runtime.switch import enable

    with _plain_errors():
        enable(mode.value, include or None, exclude, device=device, count_unserved=count_unserved)
        if record:
            record_until_exit(record)
    if patch:
        patch_on_load()
    startup.enable_in_workers(mode.value, include or [], exclude or [], device, patch)
    run_script(script, is_module, args or [])


@app.command(context_settings={"allow_interspersed_args": False})
def verify(
    script: Script,
    args: ScriptArguments = None,
    is_module: ModuleOption = False,
    mode: ModeOption = Mode.fast,
    include: IncludeOption = None,
    exclude: ExcludeOption = None,
    device: DeviceOption = None,
    patch: PatchOption = False,
) -> None:
    """Run a script, repeat each served call on PyTorch's kernel, and name the first that disagrees.

    It then exits with 1, even if the script catches the error. Other processes are not checked.
    """
    _require_script(script, is_module)
    from tilewright.cli.run import verify_script
    from tilewright.verification import verify

    with ExitStack() as stack:
        with _plain_errors():
            verification = stack.enter_context(verify(mode.value, include or None, exclude, device=device))
        if patch:
            patch_on_load()
        verify_script(script, is_module, args or [], verification)


# Unknown options are kept, because a dimension of -1 looks like one.
@app.command(context_settings={"ignore_unknown_options": True})
def explain(
    operator: Annotated[str, typer.Argument(help="Such as mm, linear, softmax or add.Tensor.")],
    args: Annotated[
        list[str] | None, typer.Argument(help="Shapes (8x64, 64x8.T, 8:int64), numbers, and name=value.")
    ] = None,
    dtype: Annotated[str, typer.Option(help="Of the tensors that name none.")] = "bf16",
    target: Annotated[
        str | None, typer.Option(help="An architecture or a card. The default is this machine's, or else sm90.")
    ] = None,
    mode: ModeOption = Mode.fast,
    batch_invariant: Annotated[bool, typer.Option("--batch-invariant", help="Implies --mode all.")] = False,
    pin: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Fix a field of a GEMM's config. Repeatable.")
    ] = None,
) -> None:
    """Show the plan for an operator and shapes, with no GPU and no compile.

    It prints the plan of each overload that the call reaches, or why PyTorch keeps it. For a matrix product it adds any
    stored winner, five runners-up and the rejected configs. It cannot follow a call that reads a tensor's values.

    Write a tensor as `8x1024`, `8,1024` or `"[8, 1024]"`, and one with no dimensions as `[]`. `32x16.T` is transposed,
    so it has 16 rows. `8:int64` has its own dtype, and `--dtype tf32` is float32 with TF32 allowed. Other arguments
    look like `-1`, `0.5`, `0,1` or `keepdim=true`.

    A bare `1024` is a vector if PyTorch accepts one there, and otherwise a number. `0` and `1` are numbers first, and
    `1024.0` always is one. A compiler option is pinned as `--pin compiler_options.waves_per_eu=2`.
    """
    from tilewright.cli.explain import show_plans

    with _plain_errors():
        show_plans(operator, args or [], dtype, target, mode.value, batch_invariant, pin or [])


@app.command()
def tune(
    file: Annotated[Path, typer.Argument(help="A workload from `run --record`, or a CSV with columns M, N and K.")],
    dtype: Annotated[str, typer.Option(help="Of a CSV's rows that name none.")] = "bf16",
    candidates: Annotated[int, typer.Option(min=1, help="How many of each ranking to time.")] = 12,
    again: Annotated[bool, typer.Option("--again", help="Also time the products that have a stored winner.")] = False,
    device: Annotated[str | None, typer.Option(help="Such as cuda:1. cpu uses Triton's interpreter.")] = None,
) -> None:
    """Time the best configs of each matrix product in a file, and store the winners.

    Each candidate runs on random tensors, and is rejected if it fails or disagrees with a reference in higher
    precision. The others are timed beside PyTorch's kernel, without the call's pins, bias or activation; a gated
    product is timed with SwiGLU. The exit code is 1 if any product could not be tuned.

    `--device cpu` is for tests, and takes products of up to 2**27 multiplications.
    """
    from tilewright.cli.tune import tune_file

    with _plain_errors():
        tune_file(file, dtype, candidates, again, device)


@app.command()
def compile(
    source: Annotated[str, typer.Argument(help="A workload from `run --record`, FILE.py:FUNCTION, or demo.")],
    target: Annotated[str, typer.Option(help="An architecture or a card.")],
    mode: Annotated[Mode | None, typer.Option(help="The default is a workload's own, or else fast.")] = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="An AMD option for every kernel. Repeatable.")
    ] = None,
    stages: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Write each kernel's stages here.")] = None,
    bundle: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Write a bundle for TILEWRIGHT_BUNDLE.")] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Processes. The default is one for each CPU core.")] = None,
) -> None:
    """Compile the kernels of a workload or a function for any target, with no GPU.

    It prints a row for each kernel, and exits with 1 if any does not fit the chip. It forks at most 16 processes unless
    `--jobs` asks for more.

    A function takes no arguments, runs with `meta` as the default device, and has the limits of `tw.compile`. A
    workload has none of those limits, but cannot hold a `tw.pointwise` function.
    """
    from tilewright.cli.compile import compile_source

    with _plain_errors():
        compile_source(source, target, mode.value if mode else None, option or [], stages, bundle, jobs)


@app.command()
def warm(
    source: Annotated[str, typer.Argument(help="A transformers model's name or folder, or a recorded workload.")],
    inference: Annotated[bool, typer.Option(help="Prepare the model's forward pass and generate.")] = True,
    training: Annotated[bool, typer.Option(help="Prepare its training step.")] = False,
    target: Annotated[str | None, typer.Option(help="An architecture or a card, if this machine lacks it.")] = None,
    mode: ModeOption = Mode.fast,
    batch_invariant: Annotated[bool, typer.Option("--batch-invariant", help="As for enable.")] = False,
    dtype: Annotated[str | None, typer.Option(help="The model's, if not the one in its config.")] = None,
    patch: Annotated[bool, typer.Option(help="Whether the model will be patched.")] = True,
) -> None:
    """Fill the caches with every kernel that a model or a workload needs, at any batch size and length.

    It reads only a model's config, so with `--target` it needs neither weights nor a GPU.
    """
    from tilewright.cli.warm import warm_source

    with _plain_errors():
        warm_source(source, inference, training, target, mode.value, batch_invariant, dtype, patch)


@app.command()
def info(
    target: Annotated[str | None, typer.Option(help="Describe this architecture or card instead.")] = None,
) -> None:
    """Show the target, versions and caches."""
    from tilewright.cli.info import show_info, show_target

    with _plain_errors():
        if target is None:
            show_info()
        else:
            show_target(target)


@app.command()
def bench(
    groups: Annotated[
        list[str] | None,
        typer.Argument(
            help=f"By default {', '.join(catalogue.DEFAULT)}. The others are "
            f"{', '.join(name for name in catalogue.GROUPS if name not in catalogue.DEFAULT)}. "
            f"The names {' and '.join(catalogue.FAMILIES)} each stand for the groups that start with them."
        ),
    ] = None,
    mode: ModeOption = Mode.fast,
    peer: Annotated[
        list[str] | None,
        typer.Option(help=f"Add a column for one of {', '.join(catalogue.PEERS)}. Repeatable."),
    ] = None,
    json: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Write every figure to this file. scoreboard and soak add to it."),
    ] = None,
    chart: Annotated[Path | None, typer.Option(dir_okay=False, help="Draw the speedups to this image.")] = None,
    seed: Annotated[int, typer.Option(help="Chooses the shapes of the groups that draw them, such as drawn.")] = 0,
    only: Annotated[
        list[str] | None, typer.Option(help="Of a long group, run the rows whose names contain this. Repeatable.")
    ] = None,
) -> None:
    """Check and time the workloads against stock PyTorch."""
    from tilewright.cli.bench import run_benchmarks

    with _plain_errors():
        run_benchmarks(groups or [], mode.value, peer or [], json, chart, seed, only or [])


def main() -> None:
    startup.forget()  # each command sets the switch itself, and some compare with stock PyTorch
    app(prog_name="tilewright")

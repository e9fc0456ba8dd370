"""`foresay check-gpu`"""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from ..common.errors import InputError
from .options import set_up_libraries

_BENCHMARK = Path(__file__).parents[1] / "benchmarks" / "iteration.py"


def check_gpu(
    benchmark: Annotated[bool, typer.Option(help="Also time an iteration against TRL.")] = True,
    shape: Annotated[
        str, typer.Option(help="The benchmark's model: 1.5b, or 7b, which takes longer.")
    ] = "1.5b",
) -> None:
    """Check that this GPU gives right results, and how fast. Nothing is downloaded."""
    import torch

    from ..experiments.gpu_check import checks

    if not torch.cuda.is_available():
        raise InputError(
            f"torch {torch.__version__} sees no GPU. Check nvidia-smi, and that torch is a CUDA build."
        )
    set_up_libraries()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    failed = False
    for name, check in checks(torch.device("cuda", torch.cuda.current_device())):
        try:
            print(f"ok      {name}: {check()}", flush=True)
        except Exception as error:  # One kernel's failure must not hide what the other checks find.
            print(f"FAILED  {name}: {type(error).__name__}: {error}", flush=True)
            failed = True
    if benchmark:
        torch.cuda.empty_cache()
        failed |= not _run_benchmark(shape)
    raise typer.Exit(int(failed))


def _run_benchmark(shape: str) -> bool:
    if not _BENCHMARK.exists():
        print("skipped the benchmark, which comes only with a clone of foresay's repository.")
        return True
    # One batch size for TRL, since the search for its best would take several times as long.
    options = ["--shape", shape, "--trl-batch", "4", *(["--vllm"] if find_spec("vllm") else [])]
    return subprocess.run([sys.executable, _BENCHMARK, *options]).returncode == 0

"""Running a model's Python under bubblewrap: no network, no files of the user's, and nothing to write to."""

import shutil
import signal
import site
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile

from ...common.errors import InputError
from .syscalls import write_filter

_PACKAGES = ("mpmath", "numpy", "sympy")
_ISOLATION = "--unshare-all --unshare-user --cap-drop ALL --die-with-parent --new-session --hostname sandbox"
_VARIABLES = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1"}
_PATIENCE = 4  # by the clock, in multiples of the CPU time: a busy machine must not fail the agent
_INSIDE = Path(__file__).with_name("inside.py").read_text(encoding="utf-8")
_HOW_TO_MEND = (
    "Code never runs outside it. It needs Linux, bubblewrap with libseccomp (apt install bubblewrap), and "
    "user namespaces, which Docker and Ubuntu restrict by default. Or set `tool` to false."
)


@dataclass(frozen=True)
class Limits:
    seconds: int  # of CPU time
    memory_mb: int
    output_bytes: int


class Sandbox:
    """Each run is a fresh process. Making a sandbox proves that it starts."""

    def __init__(self, limits: Limits) -> None:
        if (bwrap := shutil.which("bwrap")) is None:
            raise InputError(f"The Python tool's sandbox is missing: there is no `bwrap`. {_HOW_TO_MEND}")
        self._limits = limits
        self._packages = [
            Path(spec.origin).parent for spec in map(find_spec, _PACKAGES) if spec and spec.origin
        ]
        self._python = Path(sys.executable).resolve()
        self._bwrap = [bwrap, *_ISOLATION.split(), *self._mounts()]
        try:
            if (output := self.run("6 * 7")) != "42":
                raise OSError(f"it printed {output!r} for 6 * 7")
        except OSError as error:
            raise InputError(f"The Python tool's sandbox can't start: {error}. {_HOW_TO_MEND}") from error

    def run(self, code: str, seed: int = 0) -> str:
        """What the code printed, and which limit it met. An OSError is the sandbox's fault, not the code's."""
        limits = self._limits
        # One byte over the limit shows that there was more.
        arguments = seed, limits.seconds, limits.memory_mb << 20, limits.output_bytes + 1
        python = [self._python, "-S", "-s", "-u", "-c", _INSIDE, *map(str, arguments)]
        python += dict.fromkeys(package.parent for package in self._packages)
        with TemporaryFile(buffering=0) as output, TemporaryFile(buffering=0) as syscalls:
            write_filter(syscalls)
            try:
                ended = subprocess.run(
                    [*self._bwrap, "--seccomp", str(syscalls.fileno()), *python],
                    input=code.encode(errors="replace"),
                    stdout=output,
                    stderr=subprocess.PIPE,  # the code has no hold of it, so only a failed start writes here
                    env=_VARIABLES,
                    pass_fds=[syscalls.fileno()],
                    timeout=_PATIENCE * limits.seconds,
                )
                if ended.returncode and ended.stderr:
                    raise OSError(ended.stderr.decode(errors="replace").strip())
                killed_by = ended.returncode - 128
            except subprocess.TimeoutExpired:
                killed_by = signal.SIGKILL
            output.seek(0)
            printed = output.read()
        lines = [printed[: limits.output_bytes].decode(errors="replace").rstrip()]
        if len(printed) > limits.output_bytes:
            lines.append("[Stopped: too much output.]")
        elif killed_by == signal.SIGKILL:
            lines.append("[Stopped: out of time.]")
        elif killed_by in list(signal.Signals):
            lines.append("[Python crashed.]")
        return "\n".join(filter(None, lines))

    def _mounts(self) -> list[str | Path]:
        """The system's libraries and Python's, less every installed package but ours."""
        base = Path(sys.base_prefix).resolve()
        libraries = [root / name for root in (Path("/"), Path("/usr"), base) for name in ("lib", "lib64")]
        hidden = [path for path in site.getsitepackages([str(base)]) if Path(path).is_dir()]
        packages = [path for each in self._packages for path in (each, each.with_suffix(".libs"))]
        return [
            *_read_only([*dict.fromkeys(libraries), Path("/etc/ld.so.cache"), self._python]),
            *(word for path in hidden for word in ("--tmpfs", path)),
            *_read_only(packages),
            *(word for path in (*hidden, "/") for word in ("--remount-ro", path)),
            *("--chdir", "/"),
        ]


def _read_only(paths: list[Path]) -> list[str | Path]:
    return [word for path in paths for word in ("--ro-bind-try", path, path)]

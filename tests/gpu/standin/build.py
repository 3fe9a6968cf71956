"""Compiles the stand-in's libraries, once for each version of TensorFlow and of the sources."""

import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).resolve().parent
NVML = "libnvidia-ml.so.1"
CUDA = (
    "libcuda.so.1",
    "libcudart.so.12",
    "libcublas.so.12",
    "libcublasLt.so.12",
    "libcudnn.so.9",
    "libcufft.so.11",
    "libcusolver.so.11",
    "libcusparse.so.12",
    "libnccl.so.2",
)
# These are below the wheel's include folder.
SYMBOL_LISTS = "xla/tsl/cuda"
HEADERS = (
    "third_party/gpus/cuda/include",
    "third_party/gpus/cuda/libcudacxx/include",
    "third_party/gpus/cuda/nvml/include",
    "third_party/gpus/cudnn/include",
    "external/cuda_nccl/include",
)
# The calls whose output a real library would have computed.
COMPUTES = re.compile(
    r"cublas.*([gG]em[mv]|[tT]rsm|Matmul$)|cudnn(?!Get|Find).*(Forward|Backward|Execute)|cufft.*Exec"
)


class BuildError(Exception):
    """The stand-in cannot be built here."""


def built_folder() -> Path:
    """Return the folder of the build for this TensorFlow and these sources, and build it if it is missing."""
    tensorflow = _tensorflow_folder()
    cache = _cache_folder()
    built = cache / f"{importlib.metadata.version('tensorflow')}-{_hash_of_sources()}"
    with FileLock(cache / f"{built.name}.lock"):
        if not built.exists():
            # Renamed last, so that an interrupted build is never used.
            partial = cache / f"{built.name}.partial"
            shutil.rmtree(partial, ignore_errors=True)
            _build(tensorflow, partial)
            partial.rename(built)
    return built


def _cache_folder() -> Path:
    cache = Path(tempfile.gettempdir()) / f"gpu-standin-{os.getuid()}"
    cache.mkdir(mode=0o700, exist_ok=True)
    if cache.stat().st_uid != os.getuid():
        raise BuildError(f"{cache} belongs to another user. Set TMPDIR to a folder of your own.")
    return cache


def _tensorflow_folder() -> Path:
    spec = importlib.util.find_spec("tensorflow")
    if spec is None or spec.origin is None:
        raise BuildError("TensorFlow is not installed. Run `make install`.")
    folder = Path(spec.origin).parent
    for needed in (*HEADERS, SYMBOL_LISTS):
        if not (folder / "include" / needed).is_dir():
            raise BuildError(f"{folder} lacks include/{needed}. Use TensorFlow's wheel for Linux on x86-64.")
    return folder


def _hash_of_sources() -> str:
    digest = hashlib.sha256()
    for path in sorted([HERE / "build.py", HERE / "twins.cc", *HERE.glob("cuda/*")]):
        digest.update(path.name.encode())
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _build(tensorflow: Path, folder: Path) -> None:
    include = tensorflow / "include"
    (folder / "mail").mkdir(parents=True)  # for NCCL's messages

    (folder / "stubs.c").write_text(_stubs(include), encoding="utf-8")
    _compile(folder, "gcc", "-fPIC", "-c", "stubs.c")

    shared = ["g++", "-std=c++17", "-fPIC", "-shared", "-pthread", f"-isystem{include}"]
    headers = [f"-isystem{include / name}" for name in HEADERS]
    sources = sorted(HERE.glob("cuda/*.cc"))
    # Without -Bsymbolic, calls inside the library would go to TensorFlow's own stubs of the same names.
    _compile(folder, *shared, *headers, "-O1", "-Wl,-Bsymbolic", *sources, "stubs.o", "-o", "libstandin.so")

    as_the_wheel = ["-DNDEBUG", "-DEIGEN_MAX_ALIGN_BYTES=64", "-D_GLIBCXX_USE_CXX11_ABI=1"]
    framework = [f"-L{tensorflow}", "-l:libtensorflow_framework.so.2"]
    _compile(folder, *shared, *as_the_wheel, "-w", HERE / "twins.cc", *framework, "-o", "libtwins.so")

    _link(folder / "all", [NVML, *CUDA])
    _link(folder / "nvml-only", [NVML])


def _link(folder: Path, names: list[str]) -> None:
    folder.mkdir()
    for name in names:
        (folder / name).symlink_to("../libstandin.so")


def _stubs(include: Path) -> str:
    """Return C for each function that TensorFlow may look up. All are weak, so a definition in cuda/ wins."""
    lists = "".join(path.read_text(encoding="utf-8") for path in (include / SYMBOL_LISTS).glob("*.inc"))
    lines = ["int standin_stub(const char* name, int computes);"]
    for name in sorted(set(re.findall(r'^\s*"(\w+)",', lists, re.MULTILINE))):
        computes = COMPUTES.match(name) is not None
        call = f'standin_stub("{name}", {int(computes)})'
        lines.append(f"__attribute__((weak)) int {name}(void) {{ return {call}; }}")
    return "\n".join(lines) + "\n"


def _compile(folder: Path, compiler: str, *arguments: str | Path) -> None:
    if not shutil.which(compiler):
        raise BuildError(f"{compiler} is not on PATH. Install gcc, g++ and binutils.")
    done = subprocess.run([compiler, *arguments], cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BuildError(f"{compiler} failed. The stand-in was written for TensorFlow 2.22.\n{done.stderr}")

"""What Slurm has given this process, from the variables that sbatch, salloc and srun set."""

import os
import re
import subprocess

from orchestrator.errors import UserError
from orchestrator.terminal import count, warn

# Set for the processes of a Ray that spans the job, so that none of them starts a second one.
SPANNED = "ORCHESTRATOR_SLURM_SPANNED"
CUDA_MASK = "CUDA_VISIBLE_DEVICES"
HIP_MASK = "HIP_VISIBLE_DEVICES"
ROCR_MASK = "ROCR_VISIBLE_DEVICES"
# Slurm numbers its own steps, such as the batch script and salloc's shell, from here.
_FIRST_OWN_STEP = 0xFFFFFFF0
_ANSWER_SECONDS = 60


def job() -> str | None:
    """Return the id of the job that this process belongs to."""
    return os.environ.get("SLURM_JOB_ID") or None


def this_node() -> str | None:
    """Return Slurm's name for this machine, or None outside a job and in salloc's shell on a login node."""
    if not job():
        return None
    return os.environ.get("SLURMD_NODENAME") or None


def other_node_count() -> int:
    """Count the other machines that this process may use. A task of srun keeps to what srun gave it."""
    if not job() or _is_task() or SPANNED in os.environ:
        return 0
    return max(0, _number("SLURM_JOB_NUM_NODES") - bool(this_node()))


def warn_idle_nodes() -> None:
    """Warn that a run in one process leaves the job's other nodes unused."""
    idle = other_node_count()
    if not idle:
        return
    if this_node():
        warn(
            f"this run is one process, and leaves {count(idle, 'node')} of Slurm job {job()} idle.\n"
            "Set device.workers, or ask for one node."
        )
    else:
        warn(
            f"this run is on a machine outside Slurm job {job()}.\nStart it with: srun --ntasks=1 python ..."
        )


def other_nodes() -> list[str]:
    return [name for name in _names(os.environ.get("SLURM_JOB_NODELIST", "")) if name != this_node()]


def gpus_by_node() -> dict[str, int]:
    """Count the job's GPUs on each node. The result is empty where Slurm does not schedule GPUs."""
    details = _scontrol("--details", "show", "job", str(job()))
    counts: dict[str, int] = {}
    # As in "Nodes=n[1-2] CPU_IDs=0-7 Mem=8000 GRES=gpu:a100:2(IDX:0-1)".
    for nodes, held in re.findall(r"^\s*Nodes=(\S+) .*GRES=(.*)$", details, re.MULTILINE):
        gpus = sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:(,]+)?:(\d+)(?=[(,]|$)", held.strip())))
        counts |= dict.fromkeys(_names(nodes), gpus)
    if not any(counts.values()):
        return {}
    return counts


def host_of(node: str) -> str:
    """Return a node's name on the network, which need not be Slurm's name for it."""
    try:
        facts = _scontrol("--oneliner", "show", "node", node).split()
    except UserError:  # some sites hide their nodes
        return node
    return next((fact.partition("=")[2] for fact in facts if fact.startswith("NodeAddr=")), node)


def cores() -> int | None:
    """Return this process's share of the job's cores on this machine. Not every site enforces it."""
    on_node = _number("SLURM_CPUS_ON_NODE")
    if not (this_node() and on_node):
        return None
    if not _is_task():
        return on_node
    tasks_here = len(os.environ.get("SLURM_GTIDS", "0").split(","))
    return min(on_node, _number("SLURM_CPUS_PER_TASK") or max(1, on_node // tasks_here))


def memory() -> int | None:
    """Return the bytes of this machine that the job has, or None where Slurm does not count them."""
    if not this_node():
        return None
    for_cores = _number("SLURM_MEM_PER_CPU") * _number("SLURM_CPUS_ON_NODE")
    return (_number("SLURM_MEM_PER_NODE") or for_cores) * 2**20 or None


def has_no_gpus() -> bool:
    """Tell whether this machine's GPUs, if any, are for other jobs. A job with the whole node has all."""
    given = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")
    shares_node = 0 < _number("SLURM_CPUS_ON_NODE") < (os.cpu_count() or 1)
    return bool(this_node()) and shares_node and not any(map(os.environ.get, given))


def complete_gpu_masks() -> None:
    """Set the masks that Slurm leaves out. One that Slurm or the user has set stays as it is."""
    masks = os.environ
    if has_no_gpus() and not masks.keys() & {CUDA_MASK, HIP_MASK, ROCR_MASK}:
        masks[CUDA_MASK] = masks[HIP_MASK] = "-1"
    elif this_node() and (cards := masks.get(ROCR_MASK)) and masks.get(CUDA_MASK, cards) == cards:
        # HIP would apply CUDA's mask a second time, within ROCm's.
        masks.setdefault(HIP_MASK, ",".join(map(str, range(len(cards.split(","))))))


def _names(node_list: str) -> list[str]:
    return _scontrol("show", "hostnames", node_list).split()


def _is_task() -> bool:
    return _number("SLURM_STEP_ID", default=_FIRST_OWN_STEP) < _FIRST_OWN_STEP


def _number(name: str, default: int = 0) -> int:
    value = os.environ.get(name, "")
    if not value.isdecimal():
        return default
    return int(value)


def _scontrol(*arguments: str) -> str:
    try:
        return subprocess.run(
            ["scontrol", *arguments], capture_output=True, text=True, timeout=_ANSWER_SECONDS, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        cause = str(getattr(error, "stderr", None) or error).strip()
        raise UserError(
            f"Could not ask Slurm for the nodes of job {job()}: {cause}\n"
            "Put scontrol and srun on the PATH, or unset SLURM_JOB_ID to use this machine alone."
        ) from None

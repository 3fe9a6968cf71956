"""A real Slurm here, for `slurm_jobs.py`: two nodes, with two cores and two stand-in GPUs each."""

import os
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

PROGRAMS = ("unshare", "ip", "munged", "slurmctld", "slurmd", "sbatch")
# Addresses reserved for documentation. They are put on the loopback device of a private network.
NODES = {"one": "192.0.2.1", "two": "192.0.2.2"}
_INSIDE = "SLURM_SITE_IS_PRIVATE"
_CONFIG = """
ClusterName=check
SlurmctldHost=site({nodes[one]})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=4000
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
MailProg=/bin/true
GresTypes=gpu
NodeName=DEFAULT CPUs=2 RealMemory=8000 Gres=gpu:2
NodeName=one NodeHostname=site NodeAddr={nodes[one]} Port=17001
NodeName=two NodeHostname=site NodeAddr={nodes[two]} Port=17002
PartitionName=all Nodes=ALL Default=YES
"""


def move_to_private_network() -> None:
    """Run this program again where no network can be reached, and where its end ends all that it started."""
    if os.environ.pop(_INSIDE, None):
        return
    if os.geteuid() or not all(map(shutil.which, PROGRAMS)):
        sys.exit("This needs root, and Debian's slurmctld, slurmd, munge and iproute2.")
    private = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
    # The shell stays as the first process, which has to collect the orphans.
    shell = ["bash", "-c", '"$@"; exit $?', "bash", sys.executable, *sys.orig_argv[1:]]
    os.execvpe("unshare", [*private, *shell], os.environ | {_INSIDE: "1"})


def start(folder: Path) -> None:
    """Start Slurm's services, with their files in `folder`, and point Slurm's commands at them."""
    output("hostname", "site")
    output("ip", "link", "set", "lo", "up")
    for address in NODES.values():
        output("ip", "address", "add", f"{address}/32", "dev", "lo")
    (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, nodes=NODES))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    (folder / "munge.key").write_bytes(secrets.token_bytes(64))
    (folder / "munge.key").chmod(0o400)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "log", "pid", "seed"))
    output("munged", "--force", "--origin=127.0.0.1", f"--socket={folder}/munge.socket", *files)
    output("slurmctld")
    for node in NODES:
        output("slurmd", "-N", node)
    wait_until(lambda: output("sinfo", "--noheader", "--format=%t") == "idle")


def output(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def wait_until(condition: Callable[[], object], seconds: float = 600) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(output("squeue"))
        time.sleep(1)

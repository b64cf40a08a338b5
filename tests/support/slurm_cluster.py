"""A real Slurm of three nodes on loopback. Each node has an image store of its own, and two stand-in GPUs."""

import os
import shlex
import shutil
import socket
import stat
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from lab import Machine, daemon, free_port, lacking, wait_for

NODES = ("n1", "n2", "n3")
_PREPARED = Path("/opt/torchrepro-slurm/usr")
_UNUSED_MAJOR = 60  # Slurm tells GPUs apart by their device numbers.
_SETTINGS = """ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
AuthInfo=socket={folder}/munge.sock,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
PluginDir={plugins}
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n/spool
SlurmdLogFile={folder}/%n.log
SlurmdParameters=config_overrides
TaskProlog={folder}/prolog
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
{nodes}
PartitionName=main Nodes=ALL Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


@dataclass
class Cluster:
    folder: Path
    nodes: dict

    @property
    def bin(self):
        return self.folder / "bin"

    def __call__(self, program, *arguments):
        return subprocess.check_output([self.bin / program, *map(str, arguments)], text=True, cwd=self.folder).strip()

    def jobs(self, *flags):
        """The state of each job in the queue, by its id."""
        return dict(line.split() for line in self("squeue", "-h", "--array", "--format=%i %T", *flags).splitlines())

    def containers(self):
        return [name for node in self.nodes.values() for name in node.podman("ps", "--all", "--quiet").split()]

    def empty(self):
        self("scancel", "--user=root")
        wait_for(lambda: not self.jobs())


def _write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@contextmanager
def serve_slurm():
    if os.geteuid() or not _PREPARED.is_dir():
        lacking("Slurm needs root, and .ci/prepare")
    folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))  # A socket's path must be short.
    folder.chmod(0o755)
    plugins = next(_PREPARED.glob("lib/*/slurm-wlm"))
    cluster = Cluster(folder, {name: Machine(folder / name) for name in NODES})
    env = {"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": str(plugins), "SLURM_CONF": f"{folder}/slurm.conf"}
    cluster.bin.mkdir()
    for program in ("sbatch", "scancel", "scontrol", "sinfo", "squeue"):
        start = shlex.join([*(f"{name}={env[name]}" for name in env if name != "PATH"), f"{_PREPARED}/bin/{program}"])
        _write_script(
            cluster.bin / program, f'echo {program} "$@" >>"${{CALLS_TO_SLURM:-/dev/null}}"\nexec env {start} "$@"'
        )
    for program in ("slurmctld", "slurmd", "slurmstepd"):  # Under any other name, they see no GPU.
        (folder / program).symlink_to(next((_PREPARED / "sbin").glob(f"{program}*")))

    host = socket.gethostname().partition(".")[0]
    nodes = (f"NodeName={x} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} CPUs=4 Gres=gpu:2" for x in NODES)
    settings = _SETTINGS.format(host=host, port=free_port(), folder=folder, plugins=plugins, nodes="\n".join(nodes))
    (folder / "slurm.conf").write_text(settings)
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    for number in range(2):
        os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o666, os.makedev(_UNUSED_MAJOR, number))
    own = f"{folder}/$SLURMD_NODENAME"
    of_node = {"CONTAINERS_STORAGE_CONF": f"{own}/storage.conf", "TORCHREPRO_GPU_LOCKS": f"{own}/gpu-locks"}
    of_node["PATH"] = f"{own}/bin:$PATH"
    _write_script(folder / "prolog", "\n".join(f'echo "export {name}={value}"' for name, value in of_node.items()))
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(64))

    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed"))
        munged = [_PREPARED / "sbin/munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files]
        stack.enter_context(daemon(munged, folder / "munged.log", env))
        wait_for((folder / "munge.sock").exists)
        stack.enter_context(daemon([folder / "slurmctld", "-D"], folder / "slurmctld.log", env))
        for name, node in cluster.nodes.items():
            node.own_store()
            node.show_gpus(2)
            (node.path / "bin/podman").symlink_to(shutil.which("podman"))
            stack.callback(node.clean_up)
            slurmd = [folder / "slurmd", "-D", "-N", name, "-d", folder / "slurmstepd"]
            stack.enter_context(daemon(slurmd, folder / f"{name}.out", env))
        wait_for(lambda: cluster("sinfo", "-h", "--partition=main", "--format=%t %D") == "idle 3")
        stack.callback(cluster.empty)
        yield cluster

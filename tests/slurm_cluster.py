"""A real Slurm of two nodes on this machine. It listens on loopback alone, and has no accounting."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from launching import free_port

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=10
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={home}
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
ReturnToService=2
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 RealMemory=16000
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 RealMemory=16000
PartitionName=main Nodes=ALL Default=YES MaxTime=1-00:00:00 State=UP
"""


def is_available():
    return os.geteuid() == 0 and all(map(shutil.which, PROGRAMS))


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.2)


@contextmanager
def running():
    """Yields the path for SLURM_CONF."""
    with ExitStack() as held:
        home = Path(held.enter_context(tempfile.TemporaryDirectory()))
        conf, key = home / "slurm.conf", home / "munge.key"
        host = socket.gethostname().partition(".")[0]
        conf.write_text(SETTINGS.format(host=host, home=home, ports=[free_port() for _ in range(3)]))
        key.write_bytes(os.urandom(128))
        key.chmod(0o600)
        environment = os.environ | {"SLURM_CONF": str(conf)}

        def start(*words):
            log = held.enter_context((home / "daemons.log").open("a"))
            daemon = held.enter_context(subprocess.Popen(words, env=environment, stdout=log, stderr=log))
            held.callback(daemon.terminate)

        def ask(*words):
            return subprocess.run(words, env=environment, capture_output=True, text=True).stdout

        files = [f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        wait_for((home / "munge.socket").exists, 30)
        start("slurmctld", "-D")
        for node in ("one", "two"):
            (home / node).mkdir()
            start("slurmd", "-D", "-N", node)
        wait_for(lambda: ask("sinfo", "--noheader", "--format=%D %T").strip() == "2 idle", 60)
        try:
            yield conf
        finally:
            ask("scancel", "--me")
            wait_for(lambda: not ask("squeue", "--noheader"), 90)

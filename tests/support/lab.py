"""A real, throw-away Slurm cluster on one Debian machine. Needs root.

Each node has its own network namespace, host name and process table, so code that assumes "localhost" fails here as
it would on a cluster. Slurm schedules and binds the placeholder GPUs like real ones; ranks compute on the CPU.
"""

import os
import secrets
import shutil
import signal
import socket
import stat
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

PACKAGES = ["slurmctld", "slurmd", "slurm-client", "slurmdbd", "munge", "mariadb-server", "iproute2", "procps"]
PROGRAMS = ["slurmctld", "slurmd", "sbatch", "slurmdbd", "munged", "mariadbd", "ip", "pgrep"]
NODES = ["node1", "node2", "node3"]
GPUS = 8
GRACE = 20
KILL_WAIT = 15

CONFIG = """\
ClusterName=lab
SlurmctldHost={host}({net}.254)
SlurmctldPort={port}
SlurmUser=root
AuthInfo=socket={dir}/munge.sock,cred_expire={requeue_wait}
StateSaveLocation={dir}/state
SlurmdSpoolDir={dir}/spool/%n
SlurmdPidFile={dir}/spool/%n.pid
SlurmctldPidFile={dir}/slurmctld.pid
SlurmdLogFile={dir}/%n.log
SlurmctldLogFile={dir}/slurmctld.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=sched_interval=1,bf_interval={backfill},batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
DefMemPerCPU=1000
MaxJobCount=50000
ReturnToService=2
KillWait={kill_wait}
{extra}
{nodes}
PartitionName=DEFAULT Nodes=ALL MaxTime=3-00:00:00 PriorityTier=1
PartitionName=main Default=YES PriorityTier=2 PreemptMode=OFF
PartitionName=scavenge GraceTime={grace}
PartitionName=sudden
PartitionName=cancelling PreemptMode=CANCEL
PartitionName=urgent MaxTime=01:00:00 PriorityTier=3 PreemptMode=OFF
"""

ACCOUNTING = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost={net}.254
AccountingStoragePort={port}
AccountingStoragePass={dir}/munge.sock
AccountingStorageTRES=gres/gpu
"""

DATABASE = """\
AuthInfo=socket={dir}/munge.sock
DbdHost=localhost
DbdPort={port}
SlurmUser=root
LogFile={dir}/slurmdbd.log
PidFile={dir}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort={storage_port}
StorageUser=slurm
StoragePass={password}
"""


def obstacle():
    """Why no cluster can start here, if none can."""
    if sys.platform != "linux":
        return "the test cluster needs Linux"
    if os.geteuid():
        return "the test cluster needs root"
    if not all(map(shutil.which, PROGRAMS)):
        return "Slurm is not installed: run `python3 tests/lab.py install`"
    if subprocess.run(["unshare", "--net", "--pid", "--fork", "true"], capture_output=True).returncode:
        return "the test cluster needs network namespaces"
    return None


def install(*more):
    """Where it can, installs Slurm and further programs that share their package's name."""
    if not os.geteuid() and shutil.which("apt-get") and not all(map(shutil.which, [*PROGRAMS, *more])):
        environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        for command in (["update"], ["install", "-y", "--no-install-recommends", *PACKAGES, *more]):
            subprocess.run(["apt-get", "-qq", *command], check=True, env=environment, stdout=sys.stderr)


def wait_until(condition, what, timeout=90):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.1)
    return value


class Lab:
    """Labs with different numbers, 0 to 49, run side by side."""

    def __init__(self, number=0, accounting=False, requeue_wait=120, backfill=-1, extra=""):
        """`backfill` is the seconds between that scheduler's passes. Each can cost a job its shortened wait, so it is off."""
        self.backfill, self._away = backfill, set()
        self.number, self.accounting, self.requeue_wait, self.extra = number, accounting, requeue_wait, extra
        self.dir = Path(f"/tmp/hydra-launch-lab{number}")
        self.conf = self.dir / "slurm.conf"
        self.bridge, self.net = f"hl{number}", f"198.18.{100 + number}"

    def __enter__(self):
        try:
            self.up()
        except BaseException:
            self.down()
            raise
        return self

    def __exit__(self, *error):
        self.down()

    @property
    def env(self):
        outside = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "SBATCH_"))}
        return outside | {"SLURM_CONF": str(self.conf)}

    def run(self, *command, check=True):
        done = subprocess.run(
            list(map(str, command)), env=self.env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        if check and done.returncode:
            raise RuntimeError(f"{command} failed: {done.stderr}")
        return done.stdout.strip()

    def up(self):
        self.down()
        self._write_config()
        self.run("ip", "link", "add", self.bridge, "type", "bridge")
        self.run("ip", "addr", "add", f"{self.net}.254/24", "dev", self.bridge)
        self.run("ip", "link", "set", self.bridge, "up")
        self.run("mungekey", "--create", f"--keyfile={self.dir}/munge.key")
        files = {
            "key-file": "munge.key",
            "socket": "munge.sock",
            "pid-file": "munged.pid",
            "log-file": "munged.log",
            "seed-file": "munge.seed",
        }
        self.run("munged", "--force", *(f"--{option}={self.dir / name}" for option, name in files.items()))
        if self.accounting:
            self._start_accounting()
        self._spawn("slurmctld", "-c")
        for node in NODES:
            self._start_node(node)
        self._wait_for_nodes()

    def down(self):
        for node in NODES:
            self._stop_node(node)
        for file in self.dir.glob("*.pid"):
            # Only if the id still belongs to one of this lab's daemons.
            with suppress(OSError, ValueError):
                if bytes(self.conf) in Path(f"/proc/{int(file.read_text())}/environ").read_bytes():
                    os.kill(int(file.read_text()), signal.SIGKILL)
        self.run("ip", "link", "del", self.bridge, check=False)
        shutil.rmtree(self.dir, ignore_errors=True)

    def crash(self, node, noticed=True):
        """Cuts a node's power. Unless that is `noticed`, Slurm takes five minutes to find out."""
        self._stop_node(node)
        if noticed:
            self.mark_down(node)

    def mark_down(self, node):
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=silent")

    def freeze(self, node):
        """Stops all its processes. Its kernel goes on answering the network."""
        for _ in range(2):  # the second time for what was forked meanwhile
            self._signal_node(node, signal.SIGSTOP)
        self._away.add(node)

    def cut_off(self, node):
        """Pulls its cable. It goes on running, and still reaches the disk."""
        self.run("ip", "link", "set", f"{self.bridge}-{node}", "down")
        self._away.add(node)

    def thaw(self, node):
        self._signal_node(node, signal.SIGCONT)

    def bring_back(self, node):
        """A node that was frozen or cut off goes on where it was.

        One that was marked down takes no job until Slurm has ended its old steps, or Slurm would hold the job that
        comes back to it as a duplicate.
        """
        was_down = "down" in self.run("sinfo", "-h", "-n", node, "-o", "%t")
        if was_down:
            self.run("scontrol", "update", f"NodeName={node}", "State=DRAIN", "Reason=returning")
        self.thaw(node)
        self.run("ip", "link", "set", f"{self.bridge}-{node}", "up", check=False)
        if was_down:
            wait_until(lambda: self._clears_on_registering(node), f"Slurm to clear {node}", 180)
            self.run("scontrol", "update", f"NodeName={node}", "State=RESUME")
        self._away.discard(node)

    def _clears_on_registering(self, node):
        """A node does that by itself every few minutes. Slurm passes over the steps of a job that has only just ended."""
        for pid in self._daemons(node, "slurmd"):
            os.kill(pid, signal.SIGHUP)
        with suppress(TimeoutError):
            return wait_until(lambda: not self._daemons(node, "slurmstepd"), "its steps to end", 6)

    def _daemons(self, node, name):
        return sorted({int(pid) for pid in self.run("pgrep", "-x", name, check=False).split()} & set(self.pids(node)))

    @contextmanager
    def controller_away(self):
        """It takes connections, and answers none."""
        pid = int((self.dir / "slurmctld.pid").read_text())
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def revive(self):
        if dead := [node for node in NODES if not Path(f"/run/netns/{self.bridge}-{node}").exists()]:
            for node in dead:
                self._start_node(node)
                self.run("scontrol", "update", f"NodeName={node}", "State=RESUME", check=False)
            self._wait_for_nodes()

    def preempt(self, node):
        """Has a short, urgent job take all of a node's GPUs."""
        self.run(
            "sbatch",
            "--partition=urgent",
            f"--nodelist={node}",
            f"--gres=gpu:{GPUS}",
            "--output=/dev/null",
            "--wrap=true",
        )

    def job(self, job_id):
        fields = ["State", "RestartCnt", "NodeList"]
        line = self.run("squeue", "-h", "-t", "all", "-j", job_id, "-O", ",".join(f"{field}:0|" for field in fields))
        return dict(zip(fields, line.split("|"), strict=False))

    def excluded(self, job_id):
        return self.run("squeue", "-h", "-t", "all", "-j", job_id, "-o", "%x")

    def jobs(self):
        """The ids of the jobs that run or wait."""
        return self.run("squeue", "-h", "-r", "-o", "%i").split()

    def pids(self, node):
        return [int(pid) for pid in self.run("ip", "netns", "pids", f"{self.bridge}-{node}", check=False).split()]

    def clear(self):
        for node in list(self._away):
            self.bring_back(node)
        self.revive()
        if jobs := self.run("squeue", "-h", "-o", "%F").split():
            self.run("scancel", "--quiet", *set(jobs), check=False)
        wait_until(lambda: not self.jobs(), "the queue to empty")

    def _write_config(self):
        for folder in ("state", "spool", "dev"):
            (self.dir / folder).mkdir(parents=True)
        host = socket.gethostname().partition(".")[0]
        addresses = {node: f"{self.net}.{number}" for number, node in enumerate(NODES, 1)}
        hosts = {"localhost": "127.0.0.1", host: f"{self.net}.254", **addresses}
        (self.dir / "hosts").write_text(
            "".join(f"{address} {name}\n::ffff:{address} {name}-mapped\n" for name, address in hosts.items())
        )
        for number in range(GPUS):
            os.mknod(self.dir / f"dev/gpu{number}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        (self.dir / "gres.conf").write_text(
            f"Name=gpu Type=a100 File={self.dir}/dev/gpu[0-{GPUS - 1}] Flags=nvidia_gpu_env\n"
        )
        hardware = f"CPUs=64 RealMemory=512000 Gres=gpu:a100:{GPUS} Features=a100"
        nodes = "\n".join(f"NodeName={node} NodeAddr={address} {hardware}" for node, address in addresses.items())
        extra = self.extra
        if self.accounting:
            extra += "\n" + ACCOUNTING.format(net=self.net, port=17100 + self.number, dir=self.dir)
        values = {
            "host": host,
            "port": 17000 + self.number,
            "nodes": nodes,
            "extra": extra,
            "grace": GRACE,
            "kill_wait": KILL_WAIT,
        }
        self.conf.write_text(CONFIG.format_map(vars(self) | values))

    def _start_accounting(self):
        data, sock, port, password = (
            f"--datadir={self.dir}/db",
            f"--socket={self.dir}/db.sock",
            17200 + self.number,
            secrets.token_hex(8),
        )
        self.run("mariadb-install-db", "--no-defaults", "--user=root", data, "--skip-test-db")
        network = ["--skip-name-resolve", "--bind-address=127.0.0.1", f"--port={port}"]
        self._spawn(
            "mariadbd", "--no-defaults", "--user=root", data, sock, *network, f"--pid-file={self.dir}/mariadb.pid"
        )
        grant = f"grant all on slurm_acct_db.* to slurm@'127.0.0.1' identified by '{password}'; select 1"
        wait_until(lambda: self.run("mariadb", "--no-defaults", sock, "-e", grant, check=False), "the database")
        file = self.dir / "slurmdbd.conf"
        file.touch(mode=0o600)
        file.write_text(DATABASE.format(dir=self.dir, port=17100 + self.number, storage_port=port, password=password))
        self._spawn("slurmdbd")
        wait_until(lambda: self.run("sacctmgr", "show", "cluster", check=False), "slurmdbd")

    def _spawn(self, *command):
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run(["setsid", "--fork", *command], env=self.env, check=True, **quiet)

    def _start_node(self, node):
        space = f"{self.bridge}-{node}"
        self.run("ip", "netns", "add", space)
        self.run("ip", "link", "add", space, "type", "veth", "peer", "name", "eth0", "netns", space)
        self.run("ip", "link", "set", space, "master", self.bridge, "up")
        # A fixed hardware address, so that the others find a revived node at once.
        self.run(
            "ip", "-n", space, "link", "set", "eth0", "address", f"02:00:00:00:{self.number:02x}:0{node[-1]}", "up"
        )
        self.run("ip", "-n", space, "addr", "add", f"{self.net}.{node[-1]}/24", "dev", "eth0")
        self.run("ip", "-n", space, "link", "set", "lo", "up")
        boot = f"hostname {node}; mount --bind {self.dir}/hosts /etc/hosts; slurmd -D -c -N {node} & wait"
        self._spawn(
            "nsenter",
            f"--net=/run/netns/{space}",
            "unshare",
            "--uts",
            "--pid",
            "--fork",
            "--mount-proc",
            "bash",
            "-c",
            boot,
        )

    def _stop_node(self, node):
        space = f"{self.bridge}-{node}"
        # The cable goes first, since a machine without power closes no connection.
        self.run("ip", "link", "del", space, check=False)
        self._signal_node(node, signal.SIGKILL)
        self.run("ip", "netns", "del", space, check=False)

    def _signal_node(self, node, number):
        for pid in self.pids(node):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def _wait_for_nodes(self):
        def states():
            return set(self.run("sinfo", "-h", "-p", "main", "-o", "%t", check=False).split() or ["?"])

        try:  # a node is `comp` for minutes if the srun that its step reports to has crashed
            wait_until(lambda: states() <= {"idle", "mix", "alloc", "comp"}, "the nodes")
        except TimeoutError as error:
            raise TimeoutError(f"{error}, which are {states()}: {self.run('sinfo', '-hR', check=False)}") from None

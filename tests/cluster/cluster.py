"""A two-node SLURM cluster on this machine: two network namespaces joined by one link. Requires root."""

import contextlib
import os
import subprocess
import time

import psutil

ADDRESSES = {"n1": "10.77.0.1", "n2": "10.77.0.2"}
SLURM_CONFIG_TEMPLATE = """\
ClusterName=test
SlurmctldHost=n1({n1})
SlurmUser=root
AuthInfo=socket={directory}/munge.sock,cred_expire=10
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool-%n
TmpFS={directory}/spool-%n
SlurmctldPidFile={directory}/ctld.pid
SlurmdPidFile={directory}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=n1 NodeAddr={n1} CPUs=2 RealMemory=8000
NodeName=n2 NodeAddr={n2} CPUs=2 RealMemory=8000
PartitionName=debug Nodes=ALL Default=YES State=UP
"""


def wait_until(condition, description, timeout=240):
    """Poll `condition` until it is true, and fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout} s waiting for {description}"
        time.sleep(0.2)


class Cluster:
    def __init__(self, directory, environment):
        self.directory = directory
        self._namespaces = {node: f"mpifact-{os.getpid()}-{node}" for node in ADDRESSES}
        # Without UCX_TLS, processes on one machine would share memory and bypass the link.
        self._environment = environment | {"SLURM_CONF": str(directory / "slurm.conf"), "UCX_TLS": "tcp,self"}

    def _build_node_command(self, node, *command):
        setup_script = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'
        unshare_command = ["unshare", "--uts", "sh", "-c", setup_script, node, self.directory / "hosts"]
        return list(map(str, ["ip", "netns", "exec", self._namespaces[node], *unshare_command, *command]))

    def run_command(self, *command, cwd=None, **environment):
        """Run `command` on node n1, assert that it succeeds, and return its stdout."""
        result = subprocess.run(
            self._build_node_command("n1", *command),
            env=self._environment | environment,
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    @property
    def bytes_sent(self):
        """The number of bytes sent over the link, summed over both directions."""
        counters = (f"/sys/class/net/link0/statistics/{direction}_bytes" for direction in ("rx", "tx"))
        return sum(map(int, self.run_command("cat", *counters).split()))

    @contextlib.contextmanager
    def start_nodes(self):
        """Start the cluster and yield it. On exit, stop its daemons and delete its namespaces."""
        self._write_configuration()
        with contextlib.ExitStack() as stack:
            self._create_network(stack)
            self._start_munge(stack)
            self._start_daemon(stack, "n1", "slurmctld", "-D", "-c")
            for node in ADDRESSES:
                self._start_daemon(stack, node, "slurmd", "-D", "-N", node)
            wait_until(lambda: self.run_command("sinfo", "-h", "-o", "%t %D") == "idle 2", "the nodes", timeout=60)
            yield self

    def _write_configuration(self):
        directory = self.directory
        host_lines = "".join(f"{address} {node}\n" for node, address in ADDRESSES.items())
        (directory / "hosts").write_text("127.0.0.1 localhost\n" + host_lines)
        (directory / "slurm.conf").write_text(SLURM_CONFIG_TEMPLATE.format(directory=directory, **ADDRESSES))
        (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (directory / "munge.key").write_bytes(os.urandom(128))
        (directory / "munge.key").chmod(0o600)
        for node in ADDRESSES:
            (directory / f"spool-{node}").mkdir()

    def _create_network(self, stack):
        for namespace in self._namespaces.values():
            _run_ip("netns", "add", namespace)
            stack.callback(_run_ip, "netns", "delete", namespace)
        first, second = self._namespaces.values()
        _run_ip("link", "add", "link0", "netns", first, "type", "veth", "peer", "link0", "netns", second)
        for node, namespace in self._namespaces.items():
            _run_ip("-n", namespace, "address", "add", f"{ADDRESSES[node]}/24", "dev", "link0")
            for link in ("lo", "link0"):
                _run_ip("-n", namespace, "link", "set", link, "up")

    def _start_munge(self, stack):
        suffixes = {"key-file": "key", "socket": "sock", "pid-file": "pid", "log-file": "log", "seed-file": "seed"}
        path_options = [f"--{option}={self.directory}/munge.{suffix}" for option, suffix in suffixes.items()]
        self._start_daemon(stack, "n1", "munged", "--foreground", "--force", *path_options)
        wait_until((self.directory / "munge.sock").exists, "munge")

    def _start_daemon(self, stack, node, *command):
        log_file = stack.enter_context((self.directory / f"{command[0]}-{node}.out").open("w"))
        node_command = self._build_node_command(node, *command)
        daemon = subprocess.Popen(node_command, env=self._environment, stdout=log_file, stderr=log_file)
        stack.callback(_kill_process_tree, daemon)


def _run_ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


def _kill_process_tree(daemon):
    for child in psutil.Process(daemon.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    daemon.kill()
    daemon.wait()

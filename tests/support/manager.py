"""A real systemd as the first process of namespaces of its own, with nothing of the host's writable."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.daemons import PATIENCE_S, wait_for
from support.programs import need

CHECKOUT = Path(__file__).parents[2]
_BOOT = """
mount -t tmpfs -o mode=755 root root
cd root
mkdir -p usr etc dev proc sys/fs/cgroup run tmp var/tmp var/lib var/log root home old opt/gotl/bin
for each in bin sbin lib lib64; do ln -s usr/$each .; done
share() { mkdir -p "$2"; mount --bind -o ro "$1" "$2"; }
share /usr usr
share "$PYTHON" opt/python
share "$PACKAGES" opt/packages
share "$CHECKOUT" opt/checkout
cp -r ../files/. .
mount -t tmpfs -o mode=755 dev dev
for each in null zero full random urandom tty; do cp -a /dev/$each dev; done
mkdir dev/pts dev/shm
mount -t devpts -o newinstance devpts dev/pts
ln -s pts/ptmx dev/ptmx
mount -t proc proc proc
share proc/sys proc/sys
mount -t sysfs -o ro sys sys
mount -t cgroup2 cgroup sys/fs/cgroup
pivot_root . old
umount -l /old
mount --make-rshared /
systemd-sysusers
exec env -i container=gotl-test /lib/systemd/systemd --unit=test.target
"""
_GOTL = """#!/bin/sh
export LD_LIBRARY_PATH=/opt/python/lib PYTHONHOME=/opt/python
export PYTHONPATH=/opt/packages:/opt/checkout/protocol:/opt/checkout/daemon:/opt/checkout/models
exec /opt/python/bin/python{0}.{1} -m gotl "$@"
"""
_BARE = "[Unit]\nDefaultDependencies=no\n"
_FILES = {
    "etc/hosts": "127.0.0.1 localhost\n",
    "etc/machine-id": "",
    "opt/gotl/bin/gotl": _GOTL.format(*sys.version_info),
    "etc/systemd/system/test.target": _BARE + "Wants=systemd-journald.service\n",
    # These would otherwise bring in the units that set up a machine.
    "etc/systemd/system/sysinit.target": _BARE,
    "etc/systemd/system/basic.target": _BARE,
    "etc/systemd/system/modprobe@.service": "",
    "etc/systemd/system/systemd-journald-audit.socket": "",
    "etc/systemd/system/gotl-.service.d/bare.conf": _BARE,
    "etc/systemd/journald.conf": "[Journal]\nReadKMsg=no\nAudit=\n",
}


@contextmanager
def service_manager(folder):
    """Yields a function that runs a shell script as root on that machine, in the checkout."""
    need("systemctl", "apt install systemd")
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    trees = [Path(mount[1]) for mount in mounts if mount[2] == "cgroup2" and os.access(mount[1], os.W_OK)]
    if os.geteuid() or not trees or subprocess.run(["unshare", "-Cpfnm", "true"]).returncode:
        pytest.skip("a service manager of the test's own takes root, namespaces and a writable cgroup2")
    own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    group = trees[0] / own / f"gotl-test-{os.getpid()}"
    (folder / "root").mkdir()
    for name, text in _FILES.items():
        (folder / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "files" / name).write_text(text)
    (folder / "files/opt/gotl/bin/gotl").chmod(0o755)
    (folder / "files/etc/ssl").mkdir()
    shutil.copy("/etc/ssl/openssl.cnf", folder / "files/etc/ssl")
    shutil.copy("/etc/os-release", folder / "files/etc")
    paths = {"PYTHON": sys.base_prefix, "PACKAGES": sysconfig.get_path("purelib"), "CHECKOUT": str(CHECKOUT)}
    unshare = "unshare --cgroup --pid --net --mount --ipc --uts --kill-child"
    boot = f"echo $$ > {group}/cgroup.procs && exec {unshare} sh -ec {shlex.quote(_BOOT)}"
    group.mkdir()
    process = subprocess.Popen(
        ["sh", "-c", boot], cwd=folder, env=os.environ | paths, stdin=subprocess.DEVNULL
    )

    def first_pid():
        assert process.poll() is None
        pids = (group / "init.scope/cgroup.procs").read_text() if (group / "init.scope").exists() else ""
        return pids and min(map(int, pids.split()))

    def run(script):
        enter = ["nsenter", "-t", str(pid), "-m", "-p", "-n", "-i", "-u", "-r"]
        shell = ["bash", "-ec", f"cd /opt/checkout\n{script}"]
        options = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
            "text": True,
            "timeout": 2 * PATIENCE_S,
        }
        return subprocess.run([*enter, *shell], env={"PATH": "/opt/gotl/bin:/usr/bin:/usr/sbin"}, **options)

    try:
        pid = wait_for(first_pid)
        wait_for(lambda: run("systemctl is-active test.target").returncode == 0)
        yield run
    finally:
        process.send_signal(signal.SIGKILL)  # the first process goes with it, and takes all the others
        process.wait()
        wait_for(lambda: "populated 0" in (group / "cgroup.events").read_text())
        for path, _, _ in os.walk(group, topdown=False):
            Path(path).rmdir()

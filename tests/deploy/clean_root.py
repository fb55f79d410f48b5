"""Tries a bundle in a new Debian system. As root: `python -m tests.deploy.clean_root BUNDLE ROOT`.

ROOT is made by mmdebstrap unless it exists, with Python but no pip or compiler. The agent runs
there with its unit's command and user. A bundle for another machine needs qemu-user-static.
"""

import argparse
import configparser
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path
from subprocess import run

from tests.deploy.trial import secure_fleet, train_alarm

ARCHITECTURES = {"aarch64": "arm64", "armv7l": "armhf", "x86_64": "amd64"}
ARM_PACKAGES = "python3-cffi-backend,python3-msgpack,python3-numpy,python3-onnxruntime"
# onnxruntime reads the processor's features from these. The mounts end with the agent.
ENTER = """set -e
mount -t proc proc "$0/proc"
mount -t sysfs -o ro sysfs "$0/sys"
if [ -e "$0/cpuinfo" ]; then mount --bind "$0/cpuinfo" "$0/proc/cpuinfo"; fi
exec chroot "$@"
"""
# qemu 7 shows the host's /proc/cpuinfo, and onnxruntime for aarch64 crashes on that of an x86.
CORTEX_A72 = """\
processor\t: {}
Features\t: fp asimd
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd08
CPU revision\t: 3

"""


def bootstrap(root, suite, machine):
    """Unpacks the packages without running their scripts, so that any host can do it."""
    packages = "base-files,base-passwd,libstdc++6,python3" + f",{ARM_PACKAGES}" * (
        machine == "armv7l"
    )
    options = "--variant=extract", f"--include={packages}", f"--arch={ARCHITECTURES[machine]}"
    run(["mmdebstrap", *options, suite, root], check=True)
    for library in root.glob("usr/lib/*/*/lib*.so.3"):
        if library.parent.name in ("blas", "lapack"):  # their scripts would make these links
            (library.parents[1] / library.name).symlink_to(library.relative_to(library.parents[1]))
    for name in "passwd", "group":
        shutil.copy(root / f"usr/share/base-passwd/{name}.master", root / "etc" / name)


def agent_command(root, machine):
    """What systemd would run, and the state folder that it would make."""
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(root / "etc/systemd/system/multi-user.target.wants/fedbus-agent.service")
    service = unit["Service"]
    users = (line.split(":") for line in (root / "etc/passwd").read_text().splitlines())
    uid, gid = next(map(int, user[2:4]) for user in users if user[0] == service["User"])
    shutil.rmtree(state := root / "var/lib" / service["StateDirectory"], ignore_errors=True)
    state.mkdir()
    shutil.chown(state, uid, gid)
    command = service["ExecStart"].replace("%S", "/var/lib").split()
    if machine != platform.machine():
        qemu = "qemu-arm-static" if machine == "armv7l" else f"qemu-{machine}-static"
        shutil.copy(shutil.which(qemu), root / "qemu")
        if machine == "aarch64":
            (root / "cpuinfo").write_text("".join(map(CORTEX_A72.format, range(os.cpu_count()))))
        command = ["/qemu", "/usr/bin/python3", "-I", *command]
    enter = ["unshare", "--mount", "sh", "-c", ENTER, root, f"--userspec={uid}:{gid}", root]
    return enter + command, state


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("root", type=Path)
    parser.add_argument("--suite", default="bookworm")
    options = parser.parse_args()
    root = options.root.resolve()
    with tempfile.TemporaryDirectory() as scratch, secure_fleet(Path(scratch)) as fleet:
        run(["tar", "-xf", options.bundle, "-C", scratch], check=True)
        [installer] = fleet.folder.glob("*/install.py")
        [machine] = (path.name for path in installer.parent.glob("wheels/*"))
        if not root.exists():
            bootstrap(root, options.suite, machine)
        kit = fleet.folder / "fleet/kits/enrolment"
        run([sys.executable, installer, "--root", root, "--kit", kit], check=True)
        command, state = agent_command(root, machine)
        print(train_alarm(fleet, command, root / "srv/fedbus", state))
    print("The agent enrolled and trained, and its released model raises the right alarms.")


if __name__ == "__main__":
    main()

"""The bundle's packages, linked from this environment, as all that an agent can import."""

import re
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from deploy import bundle
from fedbus_broker.local.child_process import child
from tests.deploy.trial import DEPLOY, REPOSITORY, secure_fleet, train_alarm
from tests.end_to_end import toy
from tests.end_to_end.harness import wait_for
from tests.simulation.statistics import csv_text
from tests.trees.jobs import pumps


def bundled():
    """The distributions that pip would fetch, less those that the bundle drops."""
    found, pending = set(), bundle.requirements(bundle.AGENT)
    while pending:
        requirement = Requirement(pending.pop())
        name = canonicalize_name(requirement.name)
        if name not in found and (not requirement.marker or requirement.marker.evaluate()):
            found.add(name)
            pending += metadata.requires(name) or []
    return found - bundle.UNUSED


def device_command(folder, distributions):
    packages = folder / "opt" / f"{sys.version_info.major}.{sys.version_info.minor}"
    packages.mkdir(parents=True)
    build = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    paths = {REPOSITORY / path for path in build["targets"]["wheel"]["packages"]}
    for own in map(metadata.distribution, distributions):
        tops = {file.parts[0] for file in own.files} - {"..", "__pycache__"}
        paths |= {own.locate_file(top) for top in tops}
    for path in paths:
        (packages / path.name).symlink_to(path)
    return [sys.executable, "-IS", shutil.copy(DEPLOY / "device/fedbus", packages.parent)]


def test_agent_needs_all_of_the_bundle_and_nothing_else(tmp_path):
    python, *command = device_command(tmp_path, bundled())
    (boot := tmp_path / "boot").mkdir()
    (data := boot / "logs").mkdir()
    settings = (DEPLOY / "device/settings.toml").read_text().replace("/srv/fedbus", "logs")
    (boot / "settings.toml").write_text(settings, "utf-8-sig", newline="\r\n")  # as by Notepad
    agent = "agent", "--config", boot / "settings.toml", "--state", tmp_path / "device"

    with secure_fleet(tmp_path) as fleet:
        shutil.copytree(tmp_path / "fleet/kits/enrolment", boot / "kit")
        timed = [python, "-Ximporttime", *command, *agent]
        log = train_alarm(fleet, timed, data, tmp_path / "device")

    owners = metadata.packages_distributions()
    modules = set(re.findall(r"^import time:.*\| +(\w+)", log, re.MULTILINE))
    imported = {canonicalize_name(name) for module in modules for name in owners.get(module, ())}
    # The first is for ws:// and wss://. The others load in the child process that enrols.
    assert bundled() - imported == {"websockets", "cryptography", "cffi"}


def test_bundle_has_what_a_secure_job_needs(tmp_path):
    python, isolated, _ = device_command(tmp_path, bundled())
    (packages,) = (tmp_path / "opt").glob("3.*")
    code = f"""
import sys
sys.path.insert(0, {str(packages)!r})
import fedbus.fleet.vouching, fedbus_broker.security.certificates
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.hpke import AEAD, KDF, KEM, Suite
key, suite = X25519PrivateKey.generate(), Suite(KEM.X25519, KDF.HKDF_SHA256, AEAD.AES_128_GCM)
print(suite.decrypt(suite.encrypt(b"seed", key.public_key()), key).decode())
"""
    assert subprocess.check_output([python, isolated, "-c", code], text=True) == "seed\n"


def test_without_onnxruntime_an_agent_runs_an_own_trainer(tmp_path, fleet):
    agent = [*device_command(tmp_path, bundled() - {"onnxruntime"}), "agent", "--id", "device-1"]
    agent += ["--broker", fleet.url, "--state", tmp_path / "device"]
    fleet.server("server", "--coordinator")
    fleet.running.enter_context(child([*agent, "--trainer", toy.TRAINER]))
    fleet.command("submit", toy.write_job(tmp_path, rounds=2, min_devices=1))
    wait_for((tmp_path / "device/model.npz").exists)
    toy.check_model(tmp_path / "device/model.npz", ["device-1"], [1, 2])


def test_without_onnxruntime_an_agent_says_so_and_grows_trees(tmp_path, fleet):
    (data := tmp_path / "pumps.csv").write_text(csv_text(pumps()))
    agent = [*device_command(tmp_path, bundled() - {"onnxruntime"}), "agent", "--data", data]
    agent += ["--broker", fleet.url, "--state", tmp_path / "device"]
    fleet.server("server", "--coordinator")
    with (log := tmp_path / "agent.log").open("wb") as file:
        fleet.running.enter_context(child(agent, stderr=file))
    fleet.command("init", "job", "--template", "trees", "--target", "state", "--data", data)
    job = fleet.folder / "job/job.toml"
    text = job.read_text().replace("rounds = 200", "rounds = 15")
    text = text.replace("[trees]", "[trees]\nsecure = false")
    job.write_text(text + "\n[round]\nmin_devices = 1\n")

    fleet.command("submit", job, "--wait")

    wait_for((tmp_path / "device/model.onnx").exists)
    assert "trees and statistics only" in log.read_text() and "32-bit ARM" in log.read_text()


def test_command_that_needs_more_than_the_bundle_says_so(tmp_path):
    command = [*device_command(tmp_path, bundled()), "init", tmp_path / "job"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "needs onnx, which a device bundle leaves out" in done.stderr

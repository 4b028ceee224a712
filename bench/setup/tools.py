"""The programs that pip cannot install: the Pulumi CLI, an SSH server and an OpenCL CPU device. None needs root."""

import importlib.util
import os
import pwd
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from gpubench.errors import GpubenchError
from gpubench.files import write_whole
from gpubench.infra.config.tools import HAND_OVER_ENV, account_home
from gpubench.text import Say

PULUMI_INSTALLER = "https://get.pulumi.com"
PULUMI_VERSION = "3.125.0"  # the one that the tests run
PULUMI_PACKAGES = [f"pulumi-core={PULUMI_VERSION}", f"pulumi-sdk-python={PULUMI_VERSION}"]

# A wrapper rather than lines in `activate`, so that it holds in every shell, and in cron.
PULUMI_WRAPPER = """\
#!/bin/sh
# Written by `gpubench setup`. The stacks hold no secrets, so their passphrase is empty.
export PULUMI_CONFIG_PASSPHRASE=
export PULUMI_SKIP_UPDATE_CHECK=true
export PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION="${{PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION:-true}}"
venv=$(cd -P -- "${{0%/*}}/.." && pwd)
# Pulumi takes the `~` of Pulumi.yaml from the password file, and its state must lie beside the leases.
if [ -n "$HOME" ] && [ "$HOME" != {account_home} ] && [ -z "$PULUMI_BACKEND_URL" ]; then
  export PULUMI_BACKEND_URL="file://${{HOME%/}}/.gpubench/state?create_dir=true"
fi
# Pulumi looks for the plugin from the working folder, so `destroy` would fail below the project's root.
case " $* " in
  *" -C"* | *" --cwd"*) ;;
  " up "* | " preview "* | " refresh "* | " destroy "* | " down "* | " dn "*)
    root=$(pwd -P)
    while [ -n "$root" ] && [ ! -f "$root/Pulumi.yaml" ]; do root=${{root%/*}}; done
    [ -z "$root" ] || cd "$root" ;;
esac
case " $* " in
  *" destroy "* | *" down "* | *" dn "*)
    [ -n "${hand_over}" ] || [ ! -x {python} ] || exec {python} -I -S -c {destroy} {pulumi} "$@" ;;
esac
exec {pulumi} "$@"
"""

# Destroying an empty stack runs none of our code, and succeeds while another bills. Python, because a shell cannot pass
# signals to a child in the foreground; and none of our modules, so that no fault in them keeps the CLI from starting.
DESTROY = """\
import glob, os, shutil, signal, subprocess, sys
leases = os.path.expanduser("~/.gpubench/leases")
tags = {path.split("/")[-2] for path in glob.glob(glob.escape(leases) + "/*/id_ed25519")}
witness = subprocess.Popen(["/bin/sh", "-c", "read line"], stdin=subprocess.PIPE)
# On a full disk the CLI would retry for a minute, while the pod bills, and then fail.
full = tags and shutil.disk_usage(leases).free < 1 << 20
cli = subprocess.Popen(["/bin/sh", "-c", "exit 255"] if full else sys.argv[1:], close_fds=False)
def pass_on(number, frame):
    # Ctrl-C reaches the whole group, and the witness dies of it. A second one would make the CLI abort.
    try:
        witness.wait(0.1)
    except subprocess.TimeoutExpired:
        cli.send_signal(number)
numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
for number in numbers:
    signal.signal(number, pass_on)
status = cli.wait()
witness.communicate()
if glob.glob(glob.escape(leases) + "/*/lease.json"):
    words = ["full" if full else str(status), " ".join(tags), os.getcwd(), *sys.argv[2:]]
    cli = subprocess.Popen([sys.executable, "-m", "gpubench.infra.reminder", *words], cwd="/")
    status = {10: 0, 11: 1}.get(cli.wait(), status)
if -status in numbers:
    signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
sys.exit(status if status >= 0 else 128 - status)
"""

# It runs a kernel: PoCL's wheel lists a device, then fails without gcc's libraries or on a CPU that it does not know.
OPENCL_PROBE = """\
import os
os.environ.update(POCL_KERNEL_CACHE="0", PYOPENCL_NO_CACHE="1")
import pyopencl as cl
devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
context = cl.Context([max(devices, key=lambda device: device.type & cl.device_type.GPU)])
cl.Program(context, "kernel void probe() {}").build().probe(cl.CommandQueue(context), (1,), None).wait()
"""


def provide(venv: Path, tools: Path, say: Say, sshd: bool = True, opencl: bool = True) -> None:
    """Installs what is missing under `tools`, and offers it in `venv/bin`. Only `local` needs sshd and OpenCL."""
    wanted = [] if _find("pulumi", tools) else list(PULUMI_PACKAGES)
    if sshd and not _find("sshd", tools):
        wanted.append("openssh")
    mark = tools / "opencl-found"
    has_opencl = opencl and ((mark.exists() and mark.read_bytes() == _opencl_in_use()) or opencl_works())
    if opencl and not has_opencl:
        wanted.append("pocl-cpu")
    if wanted:
        _install(wanted, tools, say)

    pulumi = _find("pulumi", tools)
    if pulumi is None:
        raise GpubenchError("Could not install the Pulumi CLI. Put it on PATH (https://www.pulumi.com/docs/install/).")
    _write_wrapper(venv / "bin" / "pulumi", pulumi)
    for name in ("ssh-keygen", "ssh"):
        if (tools / "bin" / name).exists() and not shutil.which(name):
            link(venv / "bin" / name, tools / "bin" / name)

    if server := _find("sshd", tools):
        link(venv / "bin" / "sshd", server)
        if os.geteuid() == 0 and server.is_relative_to(tools):
            _let_root_run_sshd(say)
    elif sshd:
        say("No SSH server: the `local` stack needs one. Install openssh-server, or micromamba and set up again.")
    if has_opencl or (opencl and _adopt_pocl(tools)):
        tools.mkdir(exist_ok=True)
        mark.write_bytes(_opencl_in_use())
    elif opencl:
        say(
            "No working OpenCL device: without a GPU, `local` needs one. "
            "Install pocl-opencl-icd, or micromamba and set up again."
        )


def compile_rules_ahead() -> None:
    """Kingfisher takes seconds to fill its cache of rules. Nobody waits for this: without it, a bundle fills it."""
    program = "import os; os.fork() and os._exit(0); os.nice(19); import kingfisher_sdk; kingfisher_sdk.Rules()"
    quiet = subprocess.DEVNULL
    subprocess.run([sys.executable, "-c", program], cwd="/", stdin=quiet, stdout=quiet, stderr=quiet, check=False)


def link(name: Path, target: Path) -> None:
    if not (name.is_symlink() and name.readlink() == target):
        name.unlink(missing_ok=True)
        name.symlink_to(target)


def _find(name: str, tools: Path) -> Path | None:
    # What a virtual environment offers is our own wrapper or link, never the program itself.
    on_path = [each for each in os.get_exec_path() if not (Path(each).parent / "pyvenv.cfg").exists()]
    folders = [tools / "bin", Path(sys.prefix, "tools", "bin"), *on_path, Path.home() / ".pulumi" / "bin", "/usr/sbin"]
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    return Path(found).absolute() if found else None


def _install(packages: list[str], tools: Path, say: Say) -> None:
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda:
        say(f"Installing {', '.join(packages)} from conda-forge.")
        verb = "install" if (tools / "conda-meta").is_dir() else "create"
        if verb == "create":
            shutil.rmtree(tools, ignore_errors=True)
        channel = ["--override-channels", "--channel", "conda-forge"]
        _installer([conda, verb, "--quiet", "--yes", "--prefix", str(tools), *channel, *packages], say)
    if not _find("pulumi", tools):
        say("Installing the Pulumi CLI with its own installer.")
        options = shlex.join(["--version", PULUMI_VERSION, "--install-root", str(tools), "--no-edit-path"])
        _installer(["sh", "-c", f"curl -fsSL {PULUMI_INSTALLER} | sh -s -- {options}"], say)


def _installer(command: list[str], say: Say) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if complaint := done.stderr.strip():
        say(complaint[-2000:])


def _let_root_run_sshd(say: Say) -> None:
    """Run by root, sshd drops to an account and an empty folder of its own. Only a system's package makes them."""
    Path("/var/empty").mkdir(mode=0o755, exist_ok=True)
    useradd = shutil.which("useradd", path="/usr/sbin:/usr/bin")
    if useradd and "sshd" not in {user.pw_name for user in pwd.getpwall()}:
        say("Adding the system account `sshd`, which sshd needs when root runs it.")
        subprocess.run([useradd, "--system", "--home-dir=/var/empty", "--shell=/usr/sbin/nologin", "sshd"], check=False)


def opencl_works() -> bool:
    return subprocess.run([sys.executable, "-c", OPENCL_PROBE], capture_output=True, check=False).returncode == 0


def _wheels_icd() -> Path | None:
    """pyopencl's wheel has a loader that reads the ICD files in its own folder."""
    spec = importlib.util.find_spec("pyopencl")
    return Path(spec.origin).parent / ".libs" / "pocl.icd" if spec and spec.origin else None


def _opencl_in_use() -> bytes:
    """What a probe speaks for. Several Pythons share one `tools`, and installing again undoes `_adopt_pocl`."""
    icd = _wheels_icd()
    return bytes(icd or Path()) + b"\n" + (icd.read_bytes() if icd and icd.exists() else b"")


def _adopt_pocl(tools: Path) -> bool:
    """Shows conda's PoCL to pyopencl's wheel."""
    icd, wheels = tools / "etc" / "OpenCL" / "vendors" / "pocl.icd", _wheels_icd()
    if not (icd.exists() and wheels):
        return False
    wheels.parent.mkdir(exist_ok=True)
    wheels.unlink(missing_ok=True)  # the wheel's own, which did not work
    shutil.copy(icd, wheels)
    return opencl_works()


def _write_wrapper(path: Path, pulumi: Path) -> None:
    words = {"pulumi": str(pulumi), "account_home": account_home(), "python": sys.executable, "destroy": DESTROY}
    quoted = {name: shlex.quote(word) for name, word in words.items()}
    for name in ("pulumi", "python"):  # the project's folder may be renamed
        if Path(words[name]).is_relative_to(venv := path.parents[1]):
            quoted[name] = f'"$venv"/{shlex.quote(str(Path(words[name]).relative_to(venv)))}'
    text = PULUMI_WRAPPER.format(hand_over=HAND_OVER_ENV, **quoted)
    write_whole(path, text, mode=0o755)  # another terminal may be running it

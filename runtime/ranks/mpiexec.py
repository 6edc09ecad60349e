"""Finds the machine's `mpiexec`, and says how to call it: Open MPI's, or the Hydra of MPICH and its descendants."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tensorsmith.errors import MissingExtraError, RunError, TensorsmithError
from tensorsmith.paths import expand_home

PURPOSE = "A split model"
SHARED_MEMORY = Path("/dev/shm")
SHARED_BYTES_PER_RANK = 32 << 20
SMALL_QUEUES = {"NUM_CELLS": "4", "CELL_SIZE": "1024"}
LONGEST_FOLDER = 60
"""A socket's path has about 100 bytes at most."""
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
JOB_MARKS = "OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK"
JOB_PREFIXES = "OMPI_", "ORTE_", "PRTE_", "PMIX_", "PMI_", "MPI_LOCAL", "HYDRA_CONTROL", "HYDI_"
TUNING_PREFIXES = tuple(f"OMPI_MCA_{name}" for name in ("btl", "pml", "mtl", "coll", "oob", "plm_rsh"))
NETWORK_PREFIXES = (*TUNING_PREFIXES, "UCX_", "FI_", "NCCL_SOCKET", "NCCL_IB", "HYDRA_")
"""With any of these, the user may have chosen an interface."""
FORWARDED_PREFIXES = (
    "TENSORSMITH_",
    "PYTHON",
    "ORT_",
    "OPENBLAS_",
    "MPI4PY_",
    "UCX_",
    "FI_",
    "NCCL_",
    "LD_LIB",
)


class MissingMpiError(MissingExtraError):
    """MPI itself is missing, which no extra brings."""

    def __init__(self, problem: str) -> None:
        TensorsmithError.__init__(
            self,
            f"{PURPOSE} needs MPI, and {problem}. Load the cluster's MPI, or run: sudo apt-get install "
            "openmpi-bin (or, without root: pip install mpich)",
        )
        self._arguments = (problem,)  # type: ignore[assignment]


class Command(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]


def check_available() -> None:
    """Raises `MissingExtraError` unless ranks can be started here."""
    check_mpi4py()
    find()


def check_mpi4py() -> None:
    if importlib.util.find_spec("mpi4py") is None:
        raise MissingExtraError(PURPOSE, "mpi4py", "mpi")


def find() -> str:
    """This Python's own first, as mpi4py looks there first for the library."""
    if found := shutil.which("mpiexec", path=Path(sys.prefix, "bin")) or shutil.which("mpiexec"):
        return str(Path(found).absolute())
    raise MissingMpiError("there is no `mpiexec` on the PATH")


def make_scratch(ranks: int) -> Path:
    """A private folder for the files that ranks share, in memory if there is room."""
    usual = tempfile.gettempdir()
    parent = (
        SHARED_MEMORY if _has_room(ranks) else usual if len(os.fsencode(usual)) <= LONGEST_FOLDER else "/tmp"
    )
    return Path(tempfile.mkdtemp(prefix="tensorsmith-", dir=parent))


def _has_room(ranks: int) -> bool:
    usable = os.access(SHARED_MEMORY, os.W_OK)
    return usable and shutil.disk_usage(SHARED_MEMORY).free >= ranks * SHARED_BYTES_PER_RANK


def may_seclude() -> bool:
    """Whether ranks that all run here can do without this host's network."""
    return sys.platform == "linux" and not any(name.startswith(NETWORK_PREFIXES) for name in os.environ)


def command(ranks: int, hosts: Mapping[str, int], scratch: Path) -> Command:
    """Without `hosts`, all ranks run here, and nothing of theirs is left outside `scratch`."""
    program, environment = find(), _environment(alone=not hosts)
    roomy = scratch.parent == SHARED_MEMORY
    places = {f"{host}:{count}": str(count) for host, count in (hosts or {"localhost": ranks}).items()}
    rank = ["-wdir", "/", sys.executable, "-P", "-m", "tensorsmith.runtime.ranks", str(ranks)]
    if _is_open_mpi(program, environment):
        defaults = _open_mpi_defaults(scratch, alone=not hosts, roomy=roomy)
        arguments = [program, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        names = [word for name in environment if name.startswith(FORWARDED_PREFIXES) for word in ("-x", name)]
        # A section for each host, or it would choose which of them has rank 0.
        for number, (place, count) in enumerate(places.items()):
            arguments += [*[":"] * bool(number), "-n", count, "--host", place, *names, *rank]
    else:
        defaults = _hydra_defaults(alone=not hosts, roomy=roomy)
        arguments = [program, "-bind-to", "none", "-hosts", ",".join(places), "-n", str(ranks), *rank]
    return Command(arguments, defaults | environment | ({} if hosts else {"TMPDIR": str(scratch)}))


def _environment(*, alone: bool) -> dict[str, str]:
    """This process's, without what ties it to another job."""
    foreign: tuple[str, ...] = JOB_PREFIXES if any(mark in os.environ for mark in JOB_MARKS) else ()
    foreign += ("SLURM_", "PBS_", "LSB_", "PE_HOSTFILE") if alone else ()
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(foreign) or name.startswith(TUNING_PREFIXES)
    }
    if library := kept.get("TENSORSMITH_KERNELS"):
        kept["TENSORSMITH_KERNELS"] = str(expand_home(library).absolute())
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return kept | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}


def _is_open_mpi(program: str, environment: dict[str, str]) -> bool:
    try:
        said = subprocess.run(
            [program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=30
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"{program} does not run: {error}. Install MPI again") from None
    return any(name in said.stdout + said.stderr for name in (b"Open MPI", b"OpenRTE", b"open-mpi"))


def _open_mpi_defaults(scratch: Path, *, alone: bool, roomy: bool) -> dict[str, str]:
    # A rank does its own waiting. MPI's would give the core away at each look for a message.
    options = {"mpi_yield_when_idle": "0", "odls_base_sigkill_timeout": "0"}
    if alone:
        options |= {
            "pml": "ob1",
            "btl": "self,vader",
            "btl_vader_backing_directory": str(scratch),
            "oob_tcp_disable_ipv6_family": "1",
        }
        # It refuses a list of interfaces to include beside one to exclude.
        free = [user for user in ("btl", "oob") if f"OMPI_MCA_{user}_tcp_if_exclude" not in os.environ]
        options |= {f"{user}_tcp_if_include": LOOPBACK for user in free}
    elif not roomy:
        options["btl_vader_backing_directory"] = "/tmp"
    return {f"OMPI_MCA_{name}": value for name, value in options.items()} | {
        "PMIX_MCA_gds": "hash",
        # These would look for X displays and OpenCL devices.
        "HWLOC_COMPONENTS": "-gl,-opencl",
    }


def _hydra_defaults(*, alone: bool, roomy: bool) -> dict[str, str]:
    # MPICH maps its own queues in /dev/shm even when it is told not to use them.
    queues = {f"MPIR_CVAR_CH4_SHM_POSIX_IQUEUE_{name}": size for name, size in SMALL_QUEUES.items()}
    defaults = {} if roomy else {"MPIR_CVAR_NOLOCAL": "1", **queues}
    if alone:
        defaults |= {
            "HYDRA_LAUNCHER": "fork",
            "HYDRA_IFACE": LOOPBACK,
            "UCX_TLS": "self,sm" if roomy else "self,sysv",
            "FI_TCP_IFACE": LOOPBACK,
            "FI_SOCKETS_IFACE": LOOPBACK,
        }
    return defaults

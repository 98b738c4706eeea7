"""One run of each contender. Latency is in µs, rate in M/s and bandwidth in GB/s."""

import json
import os
import subprocess
import time
from dataclasses import dataclass

OUT = "target/benches"
SELVEDGE = "target/release/selvedge"
PEER_ENV = {**os.environ, "LD_LIBRARY_PATH": f"{OUT}/peers/lib", "FI_TCP_IFACE": "lo"}
UCX_TRANSPORTS = {"shm": "sm,self", "tcp": "tcp", "auto": "sm,tcp"}
# For latency, and for a stream.
UCX_TESTS = {
    "send": ("tag_lat", "tag_bw"),
    "write": ("ucp_put_lat", "ucp_put_bw"),
    "read": ("ucp_get", "ucp_get"),
    "atomic": ("ucp_fadd", "ucp_fadd"),
}


@dataclass(frozen=True)
class Load:
    kind: str  # lat, rate or bw
    size: int
    count: int
    provider: str = "shm"
    op: str = "send"


def run(*command, env=None):
    words = [str(word) for word in command]
    return subprocess.run(words, env=env, check=True, capture_output=True, text=True, timeout=300)


def output(*command, env=None):
    return run(*command, env=env).stdout


def selvedge_command(load, flags=""):
    tool, wait = "pingpong" if load.kind == "lat" else "bw", "" if "--wait" in flags else "--wait spin"
    common = f"{tool} -p {load.provider} --local --pin 0,1 -m tagged --op {load.op} --json -S {load.size} -I {load.count}"
    return [SELVEDGE, *f"{common} {wait} {flags}".split()]


def selvedge(load, flags=""):
    return figure_of(load, json.loads(output(*selvedge_command(load, flags))))


def figure_of(load: Load, row: dict[str, float]) -> float:
    return {"lat": row["usec_per_xfer"], "rate": row["msgs_per_sec"] / 1e6, "bw": row["mb_per_sec"] / 1e3}[load.kind]


def probe(provider, case, load, **settings):
    figure = float(output(f"{OUT}/probe", provider, case, load.size, load.count, env=PEER_ENV | settings).split()[-2])
    return figure / 1e3 if load.kind == "bw" else figure


def libfabric(load, **settings):
    return probe(load.provider, load.kind if load.op == "send" else f"{load.op}_{load.kind}", load, **settings)


def libfabric_asleep(load):
    return probe(load.provider, "fdlat", load, TRYWAIT="1")


def plug_in(load):
    return probe("selvedge", load.kind, load, FI_PROVIDER_PATH=f"{OUT}/plug-in", SELVEDGE_PROVIDER=load.provider)


def ucx(load):
    program, test = f"{OUT}/peers/bin/ucx_perftest", UCX_TESTS[load.op][load.kind != "lat"]
    env = {**PEER_ENV, "UCX_TLS": UCX_TRANSPORTS[load.provider]}
    with subprocess.Popen([program, "-c", "0"], env=env, stdout=subprocess.DEVNULL) as server:
        try:
            while not output("ss", "-Hltn") and server.poll() is None:
                time.sleep(0.005)
            flags = ["-c", 1, "-t", test, "-s", load.size, "-n", load.count, "-w", load.count // 10, "-f", "-v"]
            row = output(program, "127.0.0.1", *flags, env=env).splitlines()[-1].split(",")
        finally:
            server.kill()
    # Its "MB/s" is MiB/s.
    return {"lat": float(row[3]), "rate": float(row[7]) / 1e6, "bw": float(row[5]) * 2**20 / 1e9}[load.kind]


def ucx_stream(load, **settings):
    env = {**PEER_ENV, "UCX_TLS": UCX_TRANSPORTS[load.provider], **settings}
    per_second = float(output(f"{OUT}/ucx_stream", load.size, load.count, env=env))
    return per_second / 1e6 if load.kind == "rate" else per_second * load.size / 1e9


def ucx_threads() -> float:
    return float(output(f"{OUT}/ucx_threads", env={**PEER_ENV, "UCX_TLS": UCX_TRANSPORTS["shm"]}))


def floor(name):
    return float(output(f"{OUT}/floors", name).split()[1])


def copy_floor(load):
    """One copy within a core's own cache, and for latency one cache line as well."""
    rate = floor(f"memcpy={load.size}") / 1e3
    return rate if load.kind == "bw" else floor("line") + load.size / rate / 1e3


def scale(*args):
    return [float(word) for word in output(f"{OUT}/scale", *args).split()]


def pinned(rank_variable: str) -> list[str]:
    """Both libraries' ranks are put on the cores in turn."""
    return ["sh", "-c", f'exec taskset -c $((${rank_variable} % $(nproc))) "$@"', "sh"]


def allreduce(ranks: int, size: int, count: int) -> float:
    return float(output(SELVEDGE, "run", "--no-labels", "-n", ranks, *pinned("PMI_RANK"), f"{OUT}/allreduce", size, count))


def under_open_mpi(ranks: int, flags: str = "") -> list[str]:
    launch = f"{OUT}/openmpi/bin/mpiexec --allow-run-as-root --oversubscribe --bind-to none -n {ranks} {flags}"
    return [*launch.split(), *pinned("OMPI_COMM_WORLD_RANK")]


def open_mpi_allreduce(ranks: int, size: int, count: int) -> float:
    return float(output(*under_open_mpi(ranks), f"{OUT}/allreduce_openmpi", size, count))


def mpi_messages(load: Load, command: list[str], **settings: str) -> float:
    env = os.environ | {"FI_PROVIDER_PATH": f"{OUT}/plug-in"} | settings
    micros = float(output(*command, load.kind, load.size, load.count, env=env))
    return {"lat": micros, "rate": 1 / micros, "bw": load.size / micros / 1e3}[load.kind]


def mpich(load: Load, provider: str) -> float:
    command = [f"{OUT}/mpich/bin/mpiexec", "-launcher", "fork", "-n", "2", *pinned("PMI_RANK"), f"{OUT}/messages_mpich"]
    return mpi_messages(load, command, MPIR_CVAR_CH4_NETMOD="ofi", MPIR_CVAR_NOLOCAL="1", FI_PROVIDER=provider)


def open_mpi(load: Load, is_plugged: bool) -> float:
    plugged = "--mca pml cm --mca mtl ofi --mca opal_common_ofi_provider_include selvedge --mca btl self"
    launch = under_open_mpi(2, plugged if is_plugged else "--mca pml ob1 --mca btl self,sm")
    return mpi_messages(load, [*launch, f"{OUT}/messages_openmpi"])

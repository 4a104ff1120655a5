"""examples/slurm.sbatch with real torchrun, and with stand-ins for srun and scontrol. It has never met SLURM."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import tiny
from resuming import wait_until

SCRIPT = tiny.ROOT / "examples" / "slurm.sbatch"
STAND_INS = {
    "srun": 'shift 3; SLURM_NODEID=0 exec "$@"',  # the real one passes signals on to its tasks
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> "$(dirname "$0")/asked"; fi',
}


@contextmanager
def job(folder, options):
    for name, text in STAND_INS.items():
        (folder / name).write_text(f"#!/bin/bash\n{text}\n")
        (folder / name).chmod(0o755)
    slurm = {"JOB_ID": tiny.free_port() % 10000, "JOB_NODELIST": "a", "JOB_NUM_NODES": 1}
    slurm |= {"GPUS_ON_NODE": 2, "CPUS_ON_NODE": 2}
    environment = os.environ | {f"SLURM_{name}": str(value) for name, value in slurm.items()}
    environment["PATH"] = f"{folder}:{Path(sys.executable).parent}:{os.environ['PATH']}"

    command = ["bash", SCRIPT, *tiny.flags(options | {"device": "cpu", "output_dir": folder / "out"})]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=tiny.ROOT, env=environment, stdout=log, stderr=log, process_group=0)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)


def test_it_gives_torchrun_only_flags_that_every_supported_version_has():
    [launch] = re.findall(r"launch=\((.*?)\n\)", SCRIPT.read_text(), re.DOTALL)
    assert set(re.findall(r"--[\w-]+", launch)) == {"--nnodes", "--nproc_per_node", "--master_addr", "--master_port"}


@pytest.mark.slow
def test_at_the_time_limit_the_job_saves_and_is_requeued(tmp_path, llama, rows):
    with job(tmp_path, {"model": llama, "data": rows, "max_steps": 99999, "logging_steps": 1}) as process:
        wait_until((tmp_path / "out" / "metrics.jsonl").exists, lambda: process.poll() is None)
        process.send_signal(signal.SIGUSR1)
        process.wait(200)
    assert (tmp_path / "asked").read_text().startswith("requeue"), (tmp_path / "log").read_text()
    assert len(list(tmp_path.glob("out/checkpoint-*"))) == 1


@pytest.mark.slow
def test_a_job_that_was_still_preparing_is_not_requeued(tmp_path, llama):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows(1000) * 500)
    with job(tmp_path, {"model": llama, "data": rows, "cache_dir": tmp_path / "cache"}) as process:
        wait_until(lambda: list(tmp_path.glob("cache/prepared/*/.partial-*")), lambda: process.poll() is None)
        process.send_signal(signal.SIGUSR1)
        assert process.wait(200) == 1
    assert not (tmp_path / "asked").exists() and "is not requeued" in (tmp_path / "log").read_text()

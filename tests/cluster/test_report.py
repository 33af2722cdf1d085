"""`hydra-launch report`"""

import json
import re

import pytest

from support.lab import wait_until
from support.reports import rendered


def test_gpu_time_agrees_with_sacct_and_the_page_shows_each_ending(site, chromium):
    cluster = site(accounting=True)
    cluster.slow()
    job = cluster.submit(
        "num_gpus=2", "+epochs=60", "slurm.partition=scavenge", "launch.checkpoint_every=100", CUES="raise@450:1"
    )
    cluster.lab.preempt(cluster.wait_for_step(150)["node"])
    assert cluster.wait()["endings"] == ["preempted", "exception", "completed"]

    def records():
        lines = cluster.lab.run("sacct", "-nPX", "--duplicates", "-j", job, "-o", "State,ElapsedRaw").splitlines()
        return [int(line.split("|")[1]) for line in lines] if lines and lines[-1].startswith("COMPLETED") else None

    totals = json.loads(cluster("report", job, "--json"))
    assert totals["allocated"] == pytest.approx(2 * sum(wait_until(records, "the accounts")), rel=0.05)
    times = {(line["attempt"], line["step"]): line["time"] for line in cluster.trace()}
    assert totals["redone"] == pytest.approx(2 * (times[2, 449] - times[2, 400]), rel=0.3)
    assert min(totals["starting"], totals["saving"], totals["queued"]) > 0

    dom = rendered(chromium, cluster.run / "report.html")
    assert all(f">{cause}</text>" in dom for cause in ("preempted", "exception", "completed"))
    assert dom.count('class="js-line"') == 2 and not re.search(r'(src|href)="http', dom)


def test_shortening_the_wait_never_erases_an_allocation_from_the_accounts(site):
    cluster = site(accounting=True, backfill=1)
    cluster.shim("squeue", 'while [ -e slow-slurm ]; do sleep 0.1; done; exec $REAL "$@"')
    job = cluster.submit(CUES="hold@3")
    cluster.wait_for_cue("hold-3-0")
    wait_until(lambda: cluster.lab.run("sacct", "-nPX", "-j", job, "-o", "State") == "RUNNING", "the accounts")
    # The backfill runs only while some job waits.
    cluster.lab.run("sbatch", "--nodes=3", "--gres=gpu:8", "--output=/dev/null", "--wrap=true")
    slow = cluster.write("slow-slurm", "")
    cluster.lab.run("scontrol", "requeue", job)
    wait_until(lambda: cluster.lab.run("squeue", "-h", "-j", job, "-o", "%S") == "N/A", "a pass of the backfill")
    slow.unlink()
    (cluster.run / "go").touch()

    def records():
        return cluster.lab.run(
            "sacct", "-nPX", "--duplicates", "-S", "now-1hours", "-E", "now+1hours", "-j", job, "-o", "ElapsedRaw"
        ).split()

    wait_until(lambda: len(records()) == 2, "the requeued job's own record")
    assert int(records()[0]) > 0 and cluster.status()["endings"] == ["requeued"]

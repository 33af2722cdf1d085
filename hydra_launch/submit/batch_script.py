"""The sbatch script. A dry run shows the very text that a submission sends."""

import shlex
import sys
from pathlib import Path

import submitit

from hydra_launch.config.profile import Profile
from hydra_launch.runs.submission import Submission

# `setup` lines run in this shell too, so its own variables have a prefix.
_PROLOGUE = """\
cd {cwd} || exit
hl_job=$SLURM_JOB_ID hl_ending=
[ -z "$SLURM_ARRAY_JOB_ID" ] || hl_job=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID
hl_files={folder}/$hl_job
rm -f "$hl_files.failed"
trap 'hl_ending=1' TERM
hl_fail() {{ [ -n "$hl_ending" ] || echo "$1" >"$hl_files.failed"; exit 1; }}
# In place before any task starts, whatever became of the submitter.
ln -sf trainer.pkl "$hl_files"_submitted.pkl"""

# The trap also sees inside multi-line entries, but leaves the files that they source alone.
_SETUP = """\
trap '[ ${{#BASH_SOURCE[@]}} -gt 1 ] || hl_fail "the setup line failed: $hl_line"' ERR
for hl_line in \\
{lines}
do eval "$hl_line"; done
trap - ERR
set +eu"""

_EPILOGUE = """\
status=$?
if [ -e "$hl_files.${{SLURM_RESTART_COUNT:-0}}.running" ] && [ -z "$hl_ending" ]; then
  # The supervisors ended without making their next move. The next attempt judges what happened.
  trap '' TERM
  {requeue}
  exit $status
fi
[ $status = 0 ] || hl_fail "the job's tasks ended with status $status\""""
_REQUEUE = "import sys; sys.path[0] = sys.argv[1]; from hydra_launch.job.requeue import main; main()"

# With these, srun would put each GPU in a cgroup of its own, from which NCCL cannot reach the others.
# --gpu-bind=none is no way out: Slurm 22.05 then names no GPUs at all.
_UNBIND = "unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_TRES_BIND SLURM_GPU_BIND"

# Signals are ignored until Python runs, and then held until the supervisor can act on them.
# The submission's folder goes first on the path, for the copy of this package in it.
_SHIELD = """sh -c 'trap "" USR2 TERM; exec "$@"' -"""
_BOOTSTRAP = (
    "import signal, sys; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2, signal.SIGTERM]);"
    " sys.path[0] = sys.argv[1]; from submitit.core.submission import submitit_main; submitit_main()"
)


def _requeue_command(submission: Submission, profile: Profile) -> str:
    """The profile's Python may be a container's, without Slurm's commands, and ours may be missing on the node."""
    arguments = shlex.join(["-c", _REQUEUE, str(submission.path)])
    pythons = filter(None, [shlex.quote(sys.executable), profile.python])
    return " ||\n    ".join(f"{python} {arguments}" for python in pythons)


class BatchScript(submitit.SlurmExecutor):
    """submitit writes the script and its task runs the Trainer. Sending it is left to `slurm.jobs.submit`,
    which survives a lost answer."""

    @classmethod
    def affinity(cls) -> int:
        return 1  # a dry run needs no Slurm

    def __init__(self, submission: Submission, profile: Profile, name: str, count: int, cwd: Path) -> None:
        super().__init__(submission.path, python=profile.python or shlex.quote(sys.executable))
        # sbatch takes a backslash as an escape even within quotes.
        options = {key: value if value is True else str(value).replace("\\", "\\\\") for key, value in profile.options}
        setup = [_PROLOGUE.format(cwd=shlex.quote(str(cwd)), folder=shlex.quote(str(submission.path)))]
        if profile.setup:
            setup.append(_SETUP.format(lines=" \\\n".join(f"  {shlex.quote(line)}" for line in profile.setup)))
        self.update_parameters(
            **dict.fromkeys(("job_name", "nodes", "time", "wckey")),  # submitit's defaults, which nobody asked for
            additional_parameters={"job-name": name, **options, "signal": f"USR2@{profile.warning_lead}"},
            array_parallelism=profile.array_parallelism or count,
            stderr_to_stdout=True,
            use_srun=False,
            setup=setup,
            teardown=[_EPILOGUE.format(requeue=_requeue_command(submission, profile))],
        )
        if count > 1:
            self.parameters["map_count"] = count
        # Several versions of srun do not inherit --cpus-per-task.
        cores = [f"--cpus-per-task={options['cpus-per-task']}"] if "cpus-per-task" in options else []
        srun = shlex.join(["srun", "--export=ALL", "--kill-on-bad-exit=0", "--wait=0", *cores, *profile.srun_args])
        if "gpus-per-task" in options:
            srun = f"{_UNBIND}\n{srun}"
        task = shlex.join(["-u", "-c", _BOOTSTRAP, str(submission.path)])
        self.text = self._make_submission_file_text(f"{srun} \\\n  {_SHIELD} \\\n  {self.python} {task}", "") + "\n"

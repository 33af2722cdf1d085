"""`hydra-launch drill` on code with a flaw."""

import pytest

FLAWED = """
    import copy, random, time, torch, hydra_launch

    def main(cfg):
        run, model = hydra_launch.current(), torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        ema, noise, scratch = copy.deepcopy(model), torch.Generator(), copy.deepcopy(model)
        state = dict(model=model, optimizer=optimizer, scheduler=scheduler, ema=ema, noise=noise)
        run.track(**{name: value for name, value in state.items() if name != cfg.flaw})
        for epoch in run.epochs(5):
            for _ in run.steps(range(10)):
                x = torch.rand(2, generator=noise) + (cfg.flaw == "kernel") * random.SystemRandom().random() * 1e-3
                loss = model(x).square().sum()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                ema.weight.data.lerp_(model.weight.data, 0.1)
                run.log(loss=loss, clock=time.time())
            scheduler.step()
            scratch.load_state_dict(model.state_dict())
"""


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ("scheduler", ["at step 12: scheduler (StepLR)", "scheduler (StepLR) is not tracked"]),
        ("ema", ["at step 6: ema (Linear)", "ema (Linear) is not tracked"]),
        ("noise", ["at step 6: ", "model", "noise (Generator) is not tracked"]),
        ("kernel", ["nondeterministic", "at step 1: "]),
        ("none", ["PASSED", "differ between any two runs: clock"]),
    ],
)
def test_drill_names_the_step_the_state_and_the_cause(project, flaw, words):
    project.write("flawed.py", FLAWED)
    output = project("drill", "entry=flawed:main", f"+flaw={flaw}", status=0 if flaw == "none" else 1)
    assert all(text in output for text in words), output
    assert not (project.path / "outputs").exists()


def test_drill_of_code_without_run_steps_is_refused(project):
    project.write("job.py", "")
    assert "took 0 steps through run.steps" in project("drill", "--", "job.py", status=2)

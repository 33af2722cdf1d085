"""Loops that use other libraries, each the real one."""

import json
import re

import pytest

from hydra_launch.libraries.private_wandb import history_in
from support.stops import PRELUDE, stop, stop_and_compare

FIT = """
    POINTS = [(x, x.sum(0, keepdim=True)) for x in torch.arange(96.0).view(24, 4).sin()]

    def fit(run, model, optimizer, x, y):
        optimizer.zero_grad()
        (loss := (model(x) - y).square().mean()).backward()
        optimizer.step()
        pause(run.step == 8)
        return loss.detach()
"""

LOOPS = {
    "torchmetrics": """
    def main(cfg):
        import torchmetrics as tm
        run, model, means = hydra_launch.current(), nn.Linear(4, 1), []
        model.losses = tm.CatMetric()
        errors, optimizer = tm.MetricCollection([tm.MeanSquaredError(), tm.MeanAbsoluteError()]), torch.optim.SGD(model.parameters())
        run.track(model=model, optimizer=optimizer, errors=errors, means=means)
        for _ in run.epochs(3):
            for x, y in run.steps(run.loader(POINTS, 4, shuffle=True)):
                model.losses.update(fit(run, model, optimizer, x, y))
                errors(model(x).detach(), y)
            means.append([value.item() for value in errors.compute().values()])
            errors.reset()
        return means, model.losses.compute(), model.losses.update_count
    """,
    "accelerate": """
    def main(cfg):
        from accelerate import Accelerator, DataLoaderConfiguration
        run, model = hydra_launch.current(), nn.Linear(4, 1)
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True))
        optimizer = torch.optim.AdamW(model.parameters(), 0.02)
        loader, scheduler = torch.utils.data.DataLoader(POINTS, 4, shuffle=True), torch.optim.lr_scheduler.StepLR(optimizer, 3)
        model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
        run.track(model=model, optimizer=optimizer, scheduler=scheduler)
        for _ in run.epochs(3):
            for x, y in run.steps(loader):
                fit(run, model, optimizer, x, y)
                scheduler.step()
        return model.module.weight
    """,
    "datasets and torchdata": """
    def main(cfg):
        import datasets
        from torchdata.stateful_dataloader import StatefulDataLoader
        run, seen = hydra_launch.current(), []
        stream = datasets.Dataset.from_dict({"n": range(24)}).to_iterable_dataset(3).shuffle(seed=1, buffer_size=9)
        loader = StatefulDataLoader(stream, 4)
        run.track(seen=seen)
        for epoch in run.epochs(3):
            stream.set_epoch(epoch)
            for batch in run.steps(loader):
                seen += batch["n"].tolist()
                pause(run.step == 8)
        return seen
    """,
    "two optimizers in turns": """
    def main(cfg):
        run, critic, maker = hydra_launch.current(), nn.Linear(4, 1), nn.Linear(4, 4)
        judging, making = (torch.optim.RMSprop(part.parameters()) for part in (critic, maker))
        run.track(models=[critic, maker], optimizers=[judging, making])
        for x, y in run.steps(run.loader(POINTS, 4, shuffle=True), total=60):
            fit(run, nn.Sequential(maker, critic), making if run.step % 5 == 0 else judging, x, y)
        return critic.weight, maker.weight
    """,
}


@pytest.mark.parametrize("loop", LOOPS)
def test_loop_stops_soon_and_resumes_exactly(project, loop):
    project.write("job.py", PRELUDE + FIT + LOOPS[loop])
    assert stop_and_compare(project, "entry=job:main")["stopped_at"] <= 10


WANDB = """
    def main(cfg=None):
        import wandb
        if os.environ["HOW"] != "launch":
            wandb.init(dir=os.environ["HYDRA_LAUNCH_RUN_DIR"])
        run = hydra_launch.current()
        log = {"launch": run.log, "implicit": wandb.log, "explicit": lambda row: wandb.log(row, step=run.step)}[os.environ["HOW"]]
        for number in run.steps(range(1, 31)):
            pause(number == 7)
            time.sleep(0.3 * (number == 7))  # for a service that has died to be missed
            log({"number": number})
            if number == 23 and not (run.dir / "crashed").exists():
                (run.dir / "crashed").touch()
                time.sleep(1.7)
                raise ValueError
        wandb.finish() if os.environ["HOW"] == "implicit" else None

    if __name__ == "__main__":
        main()
"""


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("explicit", ["entry=job:main"]),
        ("implicit", ["launch.max_restarts=1", "--", "job.py"]),
        ("launch", ["entry=job:main", "launch.wandb=team/study", "+token=hunter2"]),
    ],
)
def test_wandb_survives_the_stop_and_gets_one_run_with_each_step_once(project, how, words):
    project.write("job.py", PRELUDE + WANDB)
    stop(project, "launch.checkpoint_every=10", *words, HOW=how)
    assert project.checkpoints() == ["step-7"]
    project("resume", project.run, HOW=how)
    assert project.status()["endings"] == ["told to stop", "exception", "completed"]

    files = sorted(project.run.glob("wandb/offline-run-*/*.wandb"))
    rows = [
        (row.step.num, json.loads(item.value_json))
        for file in files
        for row in history_in(file)
        for item in row.item
        if "number" in (item.key, *item.nested_key)
    ]
    assert len(files) == 3 and len({file.name for file in files}) == 1
    assert rows == [(number - (how == "implicit"), number) for number in range(1, 31)]
    if how == "launch":
        assert b"study" in files[0].read_bytes() and b"checkpoint_every" in files[0].read_bytes()
        assert not re.search(b'"hunter2"', files[0].read_bytes())


LIGHTNING = """
    import functools, lightning
    from hydra_launch.callbacks.lightning import Resume

    class Net(lightning.LightningModule):
        def __init__(self, optimizer=functools.partial(torch.optim.SGD)):
            super().__init__()
            self.save_hyperparameters()
            self.layer = nn.Linear(4, 1)
        def training_step(self, batch):
            print("step", self.global_step + 1, file=open("events", "a"))
            pause(self.global_step + 1 == int(sys.argv[1]))
            return self.layer(batch).mean()
        def validation_step(self, batch):
            print("validation", self.global_step, file=open("events", "a"))
            self.log("score", float(self.global_step), batch_size=1)
        def on_train_epoch_end(self):
            print("end", self.current_epoch, self.lr_schedulers().last_epoch, file=open("events", "a"))
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    if __name__ == "__main__":
        resume = Resume()
        options = dict(accelerator="cpu", max_epochs=3, logger=False, enable_checkpointing=False, num_sanity_val_steps=0)
        trainer = lightning.Trainer(callbacks=[resume] * (sys.argv[1] != "0"), **options, **eval(sys.argv[2]))
        trainer.fit(Net(), torch.ones(4, 2, 4), torch.ones(1, 2, 4), ckpt_path=resume.checkpoint)
"""


@pytest.mark.parametrize(
    ("step", "options"), [(4, "dict()"), (6, "dict(val_check_interval=2)"), (1, "dict(val_check_interval=1)")]
)
def test_lightning_loses_no_validation_and_its_metrics_reach_status(project, step, options):
    project.write("job.py", PRELUDE + LIGHTNING)
    project.python("job.py", "0", options)
    calm = (project.path / "events").rename(project.path / "calm").read_text()
    stop(project, "--", "job.py", step, options, everyone=False)
    project("resume", project.run)
    assert (project.path / "events").read_text() == calm
    assert (project.status()["metrics"], project.status()["exact"]) == ({"score": 12}, False)


@pytest.mark.parametrize(
    ("gpus", "options", "words"),
    [(2, "dict(devices=1)", "set up for 1 of the run's 2"), (1, "dict(devices=2, strategy='ddp_spawn')", "of its own")],
)
def test_lightning_that_would_train_unsynchronised_copies_is_refused(project, gpus, options, words):
    project.write("job.py", PRELUDE + LIGHTNING)
    assert words in project(f"num_gpus={gpus}", "--", "job.py", "0", options, status=1)
    assert not (project.path / "events").exists()


READS_THE_ADAPTER = """
    import peft, safetensors.torch, torch, transformers
    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    ours, whole = peft.PeftModel.from_pretrained(base, "adapter").state_dict(), safetensors.torch.load_file("whole.safetensors")
    assert ours.keys() == whole.keys() and all(torch.equal(ours[key], whole[key]) for key in ours)
    assert all(value.any() for key, value in ours.items() if "lora_B" in key)
"""


def test_lora_writes_its_base_once_and_exports_what_peft_reads(project):
    sizes = ["steps=4", "eval_every=3", "batch_size=2", "data.context=8", "data.test_windows=2", "optim.accumulate=1"]
    words = ["project=lm", "model.pretrained=distilbert/distilgpt2", "num_gpus=2", "launch.checkpoint_every=2"]
    project(*words, *sizes, "output_dir=outputs/run")
    project("resume", project.run, "steps=6")
    project("export", project.run, "adapter")
    project("export", project.run, "whole.safetensors")
    project.python(project.write("reads.py", READS_THE_ADAPTER))

    files = list(project.run.glob("checkpoints/*/*"))
    assert len({file.stat().st_ino for file in files if "frozen" in file.name}) == 2  # one for each rank
    written = sum(file.stat().st_size for file in files if file.parent.name == "step-6" and "frozen" not in file.name)
    trainable = 3 * (project.path / "adapter/adapter_model.safetensors").stat().st_size  # with Adam's two moments
    assert trainable / 2 < written < 2 * trainable

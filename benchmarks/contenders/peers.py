"""python peers.py usual|lightning INTERVAL_IN_STEPS submits one of the peers."""

import os
import signal
import sys
from pathlib import Path

import submitit


class Usual(submitit.helpers.Checkpointable):
    def __call__(self, interval):
        import common
        import torch

        submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
        torch.distributed.init_process_group("gloo")
        net, first = common.Net(), 0
        model, optimizer = torch.nn.parallel.DistributedDataParallel(net), net.optimizer()
        if os.path.exists("last.pt"):
            saved = torch.load("last.pt", mmap=True)
            net.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            first = saved["step"]
        for step in range(first, common.STEPS):
            optimizer.zero_grad()
            model(step).backward()
            optimizer.step()
            if (step + 1) % interval == 0 and torch.distributed.get_rank() == 0:
                with open("draft.pt", "wb") as file:
                    torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}, file)
                    file.flush()
                    os.fsync(file.fileno())
                os.replace("draft.pt", "last.pt")
        net.finish()


class WithLightning(submitit.helpers.Checkpointable):
    """Lightning is given Slurm's warning, and also saves on TERM."""

    def __call__(self, interval):
        import common
        import lightning
        from lightning.pytorch.callbacks import ModelCheckpoint
        from lightning.pytorch.plugins.environments import SLURMEnvironment
        from lightning.pytorch.utilities.exceptions import SIGTERMException

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = common.Net()

            def training_step(self, batch):
                return self.net(self.global_step)

            def configure_optimizers(self):
                return self.net.optimizer()

        class Checkpoint(ModelCheckpoint):
            def on_exception(self, trainer, module, exception):
                # To save when one rank alone has raised can deadlock the job.
                if isinstance(exception, SIGTERMException):
                    super().on_exception(trainer, module, exception)

        signal.signal(signal.SIGUSR2, signal.SIG_DFL)  # or Lightning would leave it to submitit, which does not save
        trainer = lightning.Trainer(
            accelerator="cpu",
            num_nodes=2,
            strategy="ddp",
            max_steps=common.STEPS,
            plugins=[SLURMEnvironment(requeue_signal=signal.SIGUSR2)],
            callbacks=[Checkpoint(".", every_n_train_steps=interval, save_on_exception=True)],
            logger=False,
            enable_progress_bar=False,
        )
        module, newest = Module(), max(Path().glob("*.ckpt"), key=os.path.getmtime, default=None)
        trainer.fit(module, range(10 * common.STEPS), ckpt_path=newest)
        if trainer.global_step == common.STEPS:
            module.net.finish()


if __name__ == "__main__":
    executor = submitit.SlurmExecutor("outputs", max_num_timeout=100)
    resources = {"nodes": 2, "ntasks_per_node": 1, "gres": "gpu:1", "partition": "scavenge", "time": 60}
    executor.update_parameters(
        **resources, signal_delay_s=120, srun_args=["--kill-on-bad-exit"], setup=["export PYTHONPATH=."]
    )
    executor.submit({"usual": Usual, "lightning": WithLightning}[sys.argv[1]](), int(sys.argv[2]))

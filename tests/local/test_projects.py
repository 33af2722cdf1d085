"""The bundled projects, in shorter cuts than their defaults."""

import json

import numpy as np
import pytest
from PIL import Image

SHORT = {
    "classify": ["epochs=3", "batch_size=128"],
    "superres": ["epochs=3", "data.drawn=200", "data.patch=24"],
    "seq2seq": ["epochs=3", "data.problems=400", "data.digits=2", "model.dropout=0.1"],
    "lm": ["steps=30", "eval_every=7", "batch_size=8", "data.test_windows=8", "model.width=16"],
}


def result(project, *overrides):
    project("output_dir=outputs/run", *overrides)
    return project.status()["result"]


def test_superres_beats_bicubic_on_held_out_images_from_a_folder(project):
    from projects.superres import drawing

    (project.path / "my images/more").mkdir(parents=True)
    for number in range(200):
        drawing(number).convert("RGBA" if number % 2 else "RGB").save(project.path / f"my images/more/{number}.PNG")
    scores = result(
        project, "project=superres", "data.path='my images'", "epochs=12", "data.patch=32", "optim.halve_every=8"
    )
    assert scores["psnr"] > scores["bicubic_psnr"] + 0.5


def test_seq2seq_solves_held_out_sums_from_a_windows_file(project):
    from projects.seq2seq import sums

    project.write("pairs.tsv", "").write_text(
        "".join(f"{a}\t{b}\r\n" for a, b in sums(10_000, 2)) + "\r\n", encoding="utf-8-sig"
    )
    scores = result(project, "project=seq2seq", "data.path=pairs.tsv", "epochs=3", "optim.warmup_steps=50")
    assert scores["answer_accuracy"] >= scores["exact_match"] >= 0.9


def test_classify_learns_from_an_image_folder_and_counts_each_sample_once(project):
    chance = np.random.default_rng(0)
    for split, count in {"train": 12, "val": 3}.items():
        for label, name in enumerate("rgb"):
            (project.path / "images" / split / name).mkdir(parents=True)
            for number in range(count):
                # One held-out image is of the wrong colour.
                colour = (label + ((split, name, number) == ("val", "r", 0))) % 3
                pixels = chance.integers(0, 50, (40, 40, 3)) + 200 * np.eye(3)[colour]
                Image.fromarray(pixels.astype("uint8")).save(project.path / f"images/{split}/{name}/{number}.jpg")
    options = [
        "data.path=images",
        "data.image_size=32",
        "batch_size=8",
        "optim.warmup_steps=5",
        "optim.schedule=linear",
        "epochs=8",
    ]
    assert result(project, *options, "num_gpus=2", "find_unused_parameters=true") == {"accuracy": 8 / 9, "top5": 1}


def test_accumulation_changes_only_the_rounding_and_fp16_scales_its_loss(project):
    project(
        "-m",
        "project=superres",
        *SHORT["superres"],
        "epochs=1",
        "optim.accumulate=1,3",
        "amp=null,fp16",
        "output_dir=outputs/sweep",
    )

    def losses(point):
        rows = (project.path / "outputs/sweep" / point / "metrics.jsonl").read_text().splitlines()
        return [json.loads(row)["loss"] for row in rows]

    whole, pieces, half = (
        losses(f"amp={amp},optim.accumulate={n}") for amp, n in [("null", 1), ("null", 3), ("fp16", 1)]
    )
    assert pieces == pytest.approx(whole, rel=1e-3)
    assert half == pytest.approx(whole, rel=0.05) and half != whole


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("classify", ["amp=bf16", "optim.accumulate=2"]),
        ("superres", ["num_workers=1"]),
        ("seq2seq", []),
        ("seq2seq", ["parallel=fsdp"]),
    ],
)
def test_project_passes_the_drill_on_two_ranks(project, name, options):
    output = project(
        "drill", f"project={name}", *SHORT[name], *options, "num_gpus=2", "+slurm=mycluster", "--seconds=100"
    )
    assert "PASSED" in output and "across an epoch boundary" in output
    assert not (project.path / "outputs").exists()


def test_lm_learns_and_goes_on_as_if_its_budget_had_been_larger(project):
    words = ["project=lm", *SHORT["lm"], "optim.schedule=constant", "optim.warmup_steps=5", "optim.lr=0.02"]
    project(*words, "steps=60", "output_dir=outputs/long")
    result(project, *words)
    project("resume", project.run, "steps=60")
    assert project.status()["result"] == project.status("outputs/long")["result"]
    assert project.status()["exact"] and project.status()["result"]["val_loss"] < 3.5  # a guess gives 5.5


@pytest.mark.parametrize("options", [["data.path=text.txt", "parallel=fsdp"], ["data.stream=rows", "num_workers=1"]])
def test_lm_passes_the_drill_over_several_passes(project, options):
    lines = [f"line {number} " * 3 for number in range(300)]
    project.write("text.txt", "\n".join(lines))
    project.write("rows/train.jsonl", "\n".join(json.dumps({"text": line}) for line in lines))
    assert "PASSED" in project("drill", "project=lm", *SHORT["lm"], *options, "num_gpus=2")

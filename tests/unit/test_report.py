"""`hydra-launch report`"""

import json

from hydra_launch.results.curves import curves
from hydra_launch.runs.folder import RunFolder


def test_long_history_is_thinned_and_keeps_its_rare_rows(tmp_path):
    rows = (
        {"step": step, "loss": 1 / step} | ({"accuracy": step} if step % 7001 == 0 else {}) for step in range(1, 50_001)
    )
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 50001, "lo')
    found = curves(RunFolder(tmp_path), points=100)
    assert found["accuracy"][0] == list(range(7001, 50_000, 7001))
    assert 50 <= len(found["loss"][0]) <= 110 and found["loss"][0] == sorted(found["loss"][0])

"""`hydra-launch report`"""

import re

from support.reports import rendered


def test_sweeps_page_overlays_curves_sorts_and_keeps_text_as_text(project, chromium):
    project.write(
        "logger.py",
        """
        import hydra_launch
        def main(cfg):
            run = hydra_launch.current()
            for step in run.steps(range(5)):
                run.log({"</script><img src=x>": len(cfg.x) * step})
            if cfg.x == "9":
                raise ImportError("\\x1b[2J<img src=x>")
        """,
    )
    project("-m", "entry=logger:main", "+x='<img src=x>','10','9'", "output_dir=outputs/sweep", status=1)
    assert "\x1b" not in project("status", "outputs/sweep")
    assert "GPU time allocated" in project("report", "outputs/sweep")
    dom = rendered(
        chromium,
        project.path / "outputs/sweep/report.html",
        "for (const _ of 'ab') document.querySelectorAll('th')[1].click()",
    )
    assert "<img" not in dom and dom.count('class="js-line"') == 2
    assert re.findall(r'data-value="(completed|failed)"', dom) == ["failed", "completed", "completed"]

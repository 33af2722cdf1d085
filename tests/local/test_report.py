"""`hydra-launch report`"""

import os
import re
import subprocess


def rendered(chromium, page, script=""):
    """The page's elements once its own code, and then `script`, have run."""
    copy = page.with_name("probed.html")
    copy.write_text(page.read_text().replace("</body>\n</html>", f"<script>{script}</script></body></html>"))
    quiet = [
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    options = [
        "--headless",
        "--disable-gpu",
        f"--user-data-dir={page.parent}/.browser",
        *quiet,
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    dom = subprocess.run(
        [chromium, *options, "--dump-dom", copy.as_uri()], capture_output=True, text=True, check=True, timeout=120
    ).stdout
    return re.sub(r"<script.*?</script>", "", dom, flags=re.DOTALL)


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

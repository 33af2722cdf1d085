"""A report's page, as a browser shows it."""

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

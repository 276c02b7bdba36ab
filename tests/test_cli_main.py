"""The `trainer-ext` command itself."""

import subprocess
import sys


def test_importing_and_help_load_no_torch():
    code = "import sys; sys.modules['torch'] = None; from trainer_ext.cli.main import main; main(['grpo', '--help'])"
    assert "--config" in subprocess.check_output([sys.executable, "-c", code], text=True)

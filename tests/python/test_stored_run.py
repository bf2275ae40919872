"""A run that format 1 stored. It is never made again, so that it shows what later releases still open."""

import shutil
from pathlib import Path

from runs import outcome

STORED = Path(__file__).parents[1] / "fixtures/run-format-1"


def test_a_stored_run_verifies_reports_and_resumes(isobit, tmp_path):
    run = shutil.copytree(STORED, tmp_path / "copy") / "run"
    verified = isobit("verify", run).stdout
    assert verified == "Verified: steps 1 to 5\nVerified: 1 checkpoint\nVerified: the final weights\n"
    isobit("report", run)
    assert "5 of 5" in (run / "report.html").read_text()
    (run / "model.safetensors").unlink()
    assert "checkpoint of step 3" in isobit("train", "--out", run, "--resume").stderr
    assert outcome(run) == outcome(STORED / "run")
    isobit("diff", run, STORED / "run")

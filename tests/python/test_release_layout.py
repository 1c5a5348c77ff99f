"""The checkpoint reader at the release's size."""

import json
import subprocess

from sparse_release import write_sparse_release


def test_opens_half_a_terabyte_without_reading_it(build, shared, tmp_path):
    write_sparse_release(shared / "model", tmp_path)
    result = json.loads(subprocess.check_output([build / "tests/hub_driver", "load", tmp_path]))
    assert result["tensors"] == 96_085
    assert result["weight_bytes"] > 500e9

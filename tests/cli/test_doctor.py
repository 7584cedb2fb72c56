from types import SimpleNamespace

import pytest

from lab.process import free_port


@pytest.mark.parametrize("gpus", [0, 1])
def test_cuda_timing_is_ok_only_where_there_is_a_gpu(cli, monkeypatch, tmp_path, gpus):
    found = [SimpleNamespace(name="A GPU", uuid="GPU-1")] * gpus
    monkeypatch.setattr("laggard.gpu_probes.survey", lambda _: (found, []))
    findings = cli("doctor", "--json", "--data", tmp_path, "--port", free_port()).json()["findings"]
    assert [each["ok"] for each in findings if each["part"] == "cuda"] == [bool(gpus), False]

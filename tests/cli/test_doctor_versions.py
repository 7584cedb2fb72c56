import pytest

from laggard.cli.doctor import _installed_engines


@pytest.mark.parametrize(("version", "findings"), [("0.16.0", 1), ("0.17.0", 0)])
def test_doctor_names_an_installed_vllm_that_is_too_old(tmp_path, monkeypatch, version, findings):
    (info := tmp_path / f"vllm-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert ["upgrade vLLM to 0.17.0" in finding.detail for finding in _installed_engines()] == [True] * findings

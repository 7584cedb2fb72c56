"""The built wheel, outside the checkout."""

import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from lab.process import Laggard

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of the sdist, as a release is."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", folder, ROOT], check=True, capture_output=True
    )
    return next(folder.glob("*.whl"))


@pytest.fixture
def bare(wheel, tmp_path):
    """With no index to fetch from, this fails if the base install needs anything."""
    venv.create(tmp_path / "venv")
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-index", wheel], check=True, capture_output=True)
    return tmp_path / "venv"


def test_the_wheel_holds_one_package(wheel):
    assert {name.split("/")[0].partition("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"laggard"}


def test_the_base_install_records_and_names_the_extra_for_the_rest(bare):
    [packages] = bare.glob("lib/*/site-packages")
    assert [path.name.partition("-")[0] for path in packages.glob("*.dist-info")] == ["laggard"]
    subprocess.run([bare / "bin/python", "-c", "import laggard.sdk, laggard.engines.vllm"], check=True, cwd=bare)
    for command, extra in (
        ("agent", "agent"),
        ("collector", "collector"),
        ("dashboard", "dashboard"),
        ("demo", "agent"),
    ):
        done = subprocess.run([bare / "bin/laggard", command], capture_output=True, text=True, cwd=bare)
        [line] = done.stderr.splitlines()
        assert done.returncode == 2
        assert f"pip install '.[{extra}]'" in line


def test_the_wheel_runs_the_demo(bare, tmp_path):
    # A path in a .pth file lends the dependencies, but not the editable install that lies among them.
    [packages] = bare.glob("lib/*/site-packages")
    (packages / "extras.pth").write_text("\n".join(site.getsitepackages()))
    with Laggard(tmp_path, "demo", "--exit", program=[bare / "bin/laggard"]) as demo:
        assert demo.process.wait(120) == 0, demo.log
    report = demo.log[demo.log.index("\n\n") :].strip().rpartition("\n\n")[0].splitlines()
    assert "This is a recording, not live traffic" in demo.log
    assert "rank 1" in demo.log
    assert "are simulated" in demo.log
    assert "of which its own work needed" in demo.log
    assert len(report) <= 50
    assert max(map(len, report)) <= 120

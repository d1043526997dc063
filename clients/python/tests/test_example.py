"""Tests the runnable example, and the wheel that users install."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from geocode_csv import read_addresses

PACKAGE_DIRECTORY = Path(__file__).parents[1]


def test_demo_passes_its_checks():
    demo = PACKAGE_DIRECTORY.parents[1] / "examples/geocode/demo.py"
    result = subprocess.run([sys.executable, demo], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "294 found, 6 no match" in result.stdout


@pytest.mark.parametrize(
    "text",
    [
        'id,address\n1,"1 Mill Road, Easton"\n',
        "\ufeffCustomers\r\n\r\nID; Address \r\n;\r\n1;1 Mill Road, Easton\r\n",
    ],
)
def test_addresses_are_read_from_common_csv_dialects(text, tmp_path):
    (tmp_path / "in.csv").write_bytes(text.encode())
    assert read_addresses(tmp_path / "in.csv") == ["1 Mill Road, Easton"]


def test_wheel_is_typed_and_needs_no_extras(replica, tmp_path):
    build = [
        sys.executable,
        "-m",
        "build",
        "--no-isolation",
        "--outdir",
        tmp_path,
        PACKAGE_DIRECTORY,
    ]
    subprocess.run(build, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path)
    assert (tmp_path / "quotakeeper/py.typed").exists()
    program = f"""
import sys, quotakeeper
assert quotakeeper.__file__.startswith({str(tmp_path)!r})
assert not {{"requests", "httpx", "geopy", "pandas"}} & set(sys.modules)
print(quotakeeper.Client({replica.address!r}, timeout=20).acquire("plain").provider)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "plain\n"

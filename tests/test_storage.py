"""Results go to a file and come back the same, with no model."""

import subprocess
import sys
from pathlib import Path

import pytest
import xarray as xr
from test_display import HOSTILE, MAKERS, edited, result

from nnsight_casebook import CasebookError, load

STORED = Path(__file__).parent / "stored"

READER = """
import pathlib, sys
from nnsight_casebook import load

found = {path: load(path) for path in pathlib.Path(sys.argv[1]).glob("*.nc")}
for path, one in found.items():
    path.with_suffix(".txt").write_text(str(one) + one._repr_html_() + one.to_frame().to_csv(), "utf-8")
assert "matplotlib" not in sys.modules
import matplotlib.pyplot as plt
for one in found.values():
    assert one.plot().has_data()
    plt.close()
assert not {"torch", "nnsight", "transformers"} & set(sys.modules)
"""


def assert_same(loaded, original):
    xr.testing.assert_identical(loaded, original)
    assert repr(loaded.attrs) == repr(original.attrs)
    assert {name: (one.dims, one.dtype) for name, one in loaded.variables.items()} == {
        name: (one.dims, one.dtype) for name, one in original.variables.items()
    }


@pytest.mark.parametrize("name", MAKERS)
def test_every_result_comes_back_the_same(name, tmp_path):
    loaded = load(result(name).to_netcdf(tmp_path / "result.nc"))
    assert_same(loaded.data, result(name).data)
    assert_same(load(loaded.to_netcdf(tmp_path / "result.nc")).data, result(name).data)


def test_odd_tokens_come_back_the_same(tmp_path):
    lens = edited("ragged lens", {"tokens": [[*HOSTILE, "\ud83d"]]}, token=[*HOSTILE, "", "nan", "NA"])
    assert_same(load(lens.to_netcdf(tmp_path / "lens.nc")).data, lens.data)


def test_stored_results_print_and_plot_without_torch(tmp_path):
    for name in MAKERS:
        result(name).to_netcdf(tmp_path / f"{name}.nc")
    subprocess.run([sys.executable, "-c", READER, tmp_path], check=True)
    for name in MAKERS:
        shown = str(result(name)) + result(name)._repr_html_() + result(name).to_frame().to_csv()
        assert (tmp_path / f"{name}.txt").read_text("utf-8") == shown


def test_a_file_of_the_first_release_still_opens():
    """Never write this file anew: it stands for those that users have kept."""
    stored = load(STORED / "recovery-0.1.0.nc")
    assert stored.verdict.values.tolist() == [
        ["mediates", "null", "null", "null"],
        ["null", "mediates", "null", "null"],
    ]
    assert stored.data.attrs["thresholds"] == {"mediates": 0.5, "null": 0.05}
    assert "L1H1 (1.00)" in str(stored)


def test_other_files_are_refused(tmp_path):
    (tmp_path / "text.nc").write_text("not netCDF")
    xr.Dataset({"a": 1}).to_netcdf(tmp_path / "foreign.nc", engine="h5netcdf")
    xr.Dataset(attrs={"casebook_format": 99}).to_netcdf(tmp_path / "later.nc", engine="h5netcdf")
    causes = {
        "absent": "doesn't exist",
        "text": "not a netCDF",
        "foreign": "not written by",
        "later": "Upgrade",
    }
    for name, cause in causes.items():
        with pytest.raises(CasebookError, match=cause):
            load(tmp_path / f"{name}.nc")

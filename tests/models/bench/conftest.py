import pytest

import gotl_models.bench.suites  # noqa: F401  # the compiled simulator stays in the usual cache folder


@pytest.fixture(autouse=True)
def results_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "gotl" / "bench"

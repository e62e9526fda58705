import pytest


@pytest.fixture
def local_store(tmp_path):
    """Point the local, quick and bundled stores' outputs at an empty directory."""
    from common.simulation.results import BUNDLED_STORE, LOCAL_STORE, QUICK_STORE, make_store

    with pytest.MonkeyPatch.context() as monkeypatch:
        for store, directory in ((LOCAL_STORE, tmp_path), (QUICK_STORE, tmp_path / "quick")):
            for key, value in vars(make_store(store.name, directory)).items():
                monkeypatch.setitem(vars(store), key, value)
        monkeypatch.setitem(vars(BUNDLED_STORE), "output_directory", tmp_path)
        yield LOCAL_STORE

import pytest

from tests.pretend_card import lay_out


@pytest.fixture
def pretend_card(no_driver, nvml_library, monkeypatch, tmp_path_factory):
    """Makes a pretend card the only card of this test. See `lay_out` for the arguments."""

    def install(stack, free_mib):
        card = lay_out(tmp_path_factory.mktemp("card"), stack, free_mib, nvml_library)
        for name, value in card.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        return card

    return install

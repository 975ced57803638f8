import pytest

from tests.support.programs import Ntx
from tests.support.tiny import TinyModel


@pytest.fixture(scope="session")
def three_tiers(tmp_path_factory):
    """A model of 8 layers, followed by options that leave some of it in each tier."""
    folder = tmp_path_factory.mktemp("tiers")
    model = TinyModel(n_layers=8).write(folder / "model.gguf")
    with Ntx(folder) as ntx:

        def plan(vram, ram):
            options = "--backend", "cpu", "--threads", 1, "-c", 128, "--vram", vram, "--ram", ram
            return (model, *options), ntx.json("plan", "-m", model, *options)

        _, resident = plan("1G", "1G")
        vram = resident["vram_total_bytes"] - resident["weight_bytes"]["vram"] // 2
        _, streamed = plan(vram, 0)
        ram = streamed["ram_total_bytes"] + streamed["weight_bytes"]["storage"] // 2
        words, tiered = plan(vram, ram)
    assert min(tiered["weight_bytes"].values()) > 500_000, tiered
    return words

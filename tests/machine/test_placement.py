"""Which GPUs a server uses, and how much memory it needs there."""

from types import SimpleNamespace

import pytest

from pytest_specdec.analysis.faults.findings import _crowding
from pytest_specdec.engine import Place
from pytest_specdec.engines.llamacpp import github, log
from pytest_specdec.engines.llamacpp.build import listed_gpus
from pytest_specdec.machine import device
from pytest_specdec.records import Launch
from tests.engines.test_builds import ASSETS
from tests.support.lab import write_gguf
from tests.support.setups import launchers, write_script

MIB = 2**20
SERVER = "build/llama-server -m target.gguf"
CARDS = ["CUDA0: Large (24000 MiB, 24000 MiB free)", "CUDA1: Small (8000 MiB, 8000 MiB free)"]


@pytest.mark.parametrize(
    ("flags", "cards", "free_mib"),
    [
        ("", ["Large", "Small"], 32000),
        ("-sm none", ["Large"], 24000),
        ("-sm none -mg 1", ["Small"], 8000),
        ("-ts 1,1", ["Large", "Small"], 16000),
        ("-ts 0/1", ["Small"], 8000),
        ("-dev CUDA1,CUDA0 -ts 1,3", ["Small", "Large"], 32000),
    ],
)
def test_free_memory_is_that_of_the_cards_in_use(lab, flags, cards, free_mib):
    lab.build(devices=CARDS)
    placement = launchers(f"{SERVER} {flags}")[0].placement
    assert placement.hardware.gpus == cards
    assert placement.free_memory().device == free_mib * MIB


def test_the_cards_are_listed_as_the_command_sees_them(lab):
    lab.build(devices=CARDS)
    write_script(
        "llama-server",
        '[ "$1$CUDA_VISIBLE_DEVICES" = --list-devices1 ] || exec build/llama-server "$@"\n'
        "printf 'Available devices:\\n  CUDA0: Small (8000 MiB, 8000 MiB free)\\n'",
    )
    placement = launchers("CUDA_VISIBLE_DEVICES=1 ./llama-server -m target.gguf")[0].placement
    assert placement.free_memory().device == 8000 * MIB
    assert placement.device.visible == "1"


def test_a_worker_holds_every_card_that_the_users_command_runs_on(lab):
    lab.build(devices=CARDS)
    place = Place(root=lab.folder, worker=1, workers=2)
    assert launchers(SERVER, place=place)[0].placement.hardware.gpus == ["Large", "Small"]


@pytest.fixture
def needed(lab):
    sizes = {"block_count": 9, "attention__head_count": 4, "attention__key_length": 256}
    write_gguf(lab.folder / "target.gguf", nextn_predict_layers=1, **sizes)
    lab.build(devices=CARDS[:1])
    return lambda flags: launchers(f"{SERVER} -c 65536 {flags}")[-1].placement.memory


def test_an_mtp_head_needs_a_cache_and_a_batch_of_its_own(needed):
    more = needed("--spec-type draft-mtp").device - needed("--spec-type ngram-mod").device
    assert more == 65536 * 4 * 256 * 4 + 512 * 4 * (300 + 65536)


def test_a_larger_batch_needs_more(needed):
    assert needed("-ub 2048").device - needed("").device == 1536 * 4 * (300 + 65536)


def test_the_prompt_cache_takes_from_the_gpu_only_where_memory_is_shared(lab, needed):
    assert needed("-cram 1000").device == needed("-cram 0").device
    lab.build(devices=["MTL0: Apple M4 (24000 MiB, 24000 MiB free)"])
    assert needed("-cram 1000").device - needed("-cram 0").device == pytest.approx(1000 * MIB)


def test_experts_that_fit_moves_off_the_gpu_are_a_finding():
    def run(on_gpu):
        said = (
            "I load_tensors: offloaded 41/41 layers to GPU\n"
            "I load_tensors:   CPU_Mapped model buffer size = 19000.00 MiB\n"
            f"I load_tensors:        CUDA0 model buffer size = {on_gpu}.20 MiB\n....\n"
            "I load_tensors: offloaded 2/2 layers to GPU\n"
            "I load_tensors:        CUDA0 model buffer size =   900.00 MiB\n"
        )
        launch = Launch(gpu_layers=log.gpu_layers(said), gpu_weights_mib=log.gpu_weights_mib(said))
        return SimpleNamespace(launches=[launch])

    (finding,) = _crowding(run(11000), run(12000))
    assert "11,000 MiB of the model's weights on the GPU with it, and 12,000" in finding.message


@pytest.mark.parametrize(
    ("before", "listed", "shares_ram"),
    [
        ("", "Vulkan0: AMD Radeon Graphics (RADV GFX1201)", False),
        ("", "Vulkan0: AMD Radeon Graphics (RADV NAVI31)", False),
        ("", "Vulkan0: AMD Radeon Graphics (RADV GFX1151)", True),
        ("  Device 0: AMD Radeon Graphics, gfx1201 (0x1201)", "ROCm0: AMD Radeon Graphics", False),
        ("  Device 0: AMD Radeon Graphics, gfx1103 (0x1103)", "ROCm0: AMD Radeon Graphics", True),
    ],
)
def test_an_amd_card_is_told_from_a_processors_graphics_by_its_chip(before, listed, shares_ram):
    (gpu,) = listed_gpus(f"{before}\nAvailable devices:\n  {listed} (9 MiB, 9 MiB free)\n")
    assert gpu.shares_ram is shares_ram


def test_an_amd_card_that_the_build_cannot_see_is_idle(lab, monkeypatch):
    monkeypatch.setattr(device, "GRAPHICS", lab.folder)
    monkeypatch.setattr(device.nvidia, "card_names", list)
    monkeypatch.setattr(device, "_cpu", lambda: ("Ryzen", []))
    for number, memory in ((128, 16 * 2**30), (129, 2**29)):
        (card := lab.folder / f"renderD{number}" / "device").mkdir(parents=True)
        (card / "vendor").write_text("0x1002\n")
        (card / "mem_info_vram_total").write_text(f"{memory}\n")
    assert launchers(SERVER)[0].placement.hardware.idle_gpus == ["AMD GPU with 16 GiB"]


@pytest.mark.parametrize(
    ("driver", "backend"), [((13, 0), "cuda-12.4"), ((13, 3), "cuda-13.3"), ((12, 2), "vulkan")]
)
def test_a_release_is_never_for_a_newer_cuda_than_the_drivers(driver, backend):
    assert backend in github.choose_assets(ASSETS, "Windows", "AMD64", driver, True, (8, 0))[0]

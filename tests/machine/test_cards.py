"""The cards and the budget, through the real pynvml and a stand-in for NVIDIA's library."""

import ctypes
import os
import signal
import subprocess

import psutil
import pynvml
import pytest

from protofit import check
from protofit.errors import GpuError, OptionError
from protofit.files import load
from protofit.machine import GpuProcess, cards, gpus
from protofit.sizes import GIB, MIB
from tests.run import models
from tests.run.models import codes, simple
from tests.support import PROJECT, cli, find_target, write

# CUDA's driver, with the card in slot 2 as its fastest.
CUDA = """
#include <stdio.h>
int cuInit(unsigned flags) { return 0; }
int cuDeviceGet(int *device, int number) { *device = number; return number > 1; }
int cuDeviceGetPCIBusId(char *id, int size, int device) {
  return snprintf(id, size, "0000:0%d:00.0", 2 - device) < 0;
}
"""


@pytest.fixture(autouse=True)
def _ask_cuda_afresh():
    cards._bus_ids_from_cuda.cache_clear()
    yield
    cards._bus_ids_from_cuda.cache_clear()


def test_memory_and_who_holds_it(machine):
    machine.add_card(4096).hold(11, 300, "/usr/lib/xorg/Xorg", kind="G")
    machine.hold(12, 700, "/opt/chrome/chrome --type=gpu --dir=/a/b").hold(os.getpid(), 24)
    (card,) = gpus()
    assert (card.number, card.name, card.uuid) == (0, "GeForce GTX 970", "GPU-0abc")
    assert (card.total_bytes, card.used_bytes, card.free_bytes) == (4 * GIB, GIB, 3 * GIB)
    assert card.processes == (
        GpuProcess(12, "chrome", 700 * MIB),
        GpuProcess(11, "Xorg", 300 * MIB),
        GpuProcess(os.getpid(), psutil.Process().name(), 24 * MIB),
    )


def test_a_process_that_computes_and_draws_counts_once(machine):
    machine.add_card().hold(11, 300, "game").hold(11, 300, kind="G")
    assert gpus()[0].processes == (GpuProcess(11, "game", 300 * MIB),)


def test_what_the_driver_does_not_support_is_left_out(machine):
    machine.add_card(no_process_memory=1).hold(11, 300, r"C:\Windows\dwm.exe")
    machine.add_card(forbidden=1).add_card(total=None, name=None, uuid=None, no_process_list=1)
    windows, bare = gpus()
    assert windows.processes == (GpuProcess(11, "dwm.exe", None),)
    assert (bare.number, bare.index, bare.free_bytes, bare.uuid) == (1, 2, None, None)
    assert "does not report its memory" in cli("gpus").text
    with pytest.raises(GpuError, match="--memory"):
        find_target(None, gpu=[1])


@pytest.mark.parametrize(
    ("visible", "indices"),
    [
        (None, [1, 2, 0]),
        ("2,0", [0, 1]),
        ("GPU-2a, 0", [2, 1]),
        ("1,-1,0", [2]),
        ("GPU-", []),
        ("", []),
    ],
)
def test_cards_have_cudas_numbers(machine, monkeypatch, visible, indices):
    machine.add_card(bus=9).add_card(bus=1).add_card(bus=2)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [card.index for card in gpus() if card.number is not None] == indices
    assert len(gpus()) == 3


def test_cuda_is_asked_which_of_unlike_cards_comes_first(machine, monkeypatch, tmp_path):
    machine.add_card(name="Quadro K620").add_card(name="Titan X")
    monkeypatch.delenv("CUDA_DEVICE_ORDER")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    subprocess.run(["cc", "-shared", "-o", "libcuda.so.1", write("cuda.c", CUDA)], check=True)
    budget = find_target(None)
    assert (budget.cards[0].name, budget.budget_warnings) == ("Titan X", ())


def test_an_order_that_is_a_guess_says_so(machine, monkeypatch):
    machine.add_card(name="Quadro K620").add_card(name="Titan X")
    monkeypatch.delenv("CUDA_DEVICE_ORDER")
    monkeypatch.setattr(cards, "_ASK_CUDA", "raise OSError")
    budget = find_target(None)
    assert (budget.cards[0].name, codes(budget.budget_warnings)) == ("Quadro K620", ["gpu_order"])


def test_a_jetson_has_the_hosts_memory(no_driver, monkeypatch):
    monkeypatch.setattr(cards, "_JETSON_MARK", write("nv_tegra_release", "R32"))
    assert gpus()[0].total_bytes == psutil.virtual_memory().total


def test_the_budget_is_what_is_free_on_the_tightest_card(machine):
    machine.add_card(8000).add_card(4000).hold(11, 1000, card=1)
    model = load(simple())
    assert find_target(model).budget_bytes == 7200 * MIB
    assert find_target(model, gpu=[0, 1], headroom="1000MiB").budget_bytes == 2000 * MIB
    assert find_target(load(simple(device_id="[1, 7]"))).memory_bytes == 3000 * MIB


def test_a_given_memory_is_held_against_what_is_free(machine):
    machine.add_card(4096).hold(11, 600, "Xorg")
    assert codes(find_target(None, memory="2GiB").budget_warnings) == ["desktop_not_counted"]
    budget = find_target(None, memory="4GiB", headroom=0)
    assert (budget.budget_bytes, codes(budget.budget_warnings)) == (4 * GIB, ["less_free"])
    assert (
        "3496 MiB" in budget.budget_warnings[0].message
        and "Xorg" in budget.budget_warnings[0].message
    )


def test_an_unknown_card(machine):
    machine.add_card()
    with pytest.raises(GpuError, match=r"--gpu names GPU 3.*GPU 0 \(GeForce"):
        find_target(None, memory="1GiB", gpu=[3])
    for_another_machine = load(simple(device_id=3))
    with pytest.raises(GpuError, match="device_id names GPU 3"):
        find_target(for_another_machine)
    assert find_target(for_another_machine, memory="1GiB").cards == ()


def test_without_a_driver(no_driver):
    assert find_target(None, memory="1000MiB", gpu=[3]).budget_bytes == 900 * MIB
    assert find_target(None, device="cpu").memory_bytes <= psutil.virtual_memory().total
    with pytest.raises(GpuError, match=r"no working NVIDIA driver.*--memory"):
        find_target(None)
    result = cli("gpus")
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)


@pytest.mark.parametrize("options", [{"headroom": "100%"}, {"headroom": "x"}, {"device": "tpu"}])
def test_bad_options(no_driver, options):
    with pytest.raises(OptionError):
        find_target(None, memory="1GiB", **options)


def test_the_command(machine, monkeypatch):
    machine.add_card(3000).add_card(name="Titan X").hold(11, 1000, "[bold]Xorg")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert cli("gpus").out.splitlines()[:5] == [
        "GPU 0: GeForce GTX 970",
        f"  {'█' * 10}{'░' * 20}  1000 MiB used, 2000 MiB free of 3000 MiB",
        "    1000 MiB  [bold]Xorg (pid 11)",
        "",
        "Titan X, hidden by CUDA_VISIBLE_DEVICES",
    ]
    assert cli("gpus", "--json").json["gpus"][0]["free_bytes"] == 2000 * MIB
    assert cli("gpus", "--json", "--watch").status == 2


def test_watching_shows_a_newcomer(machine):
    machine.add_card()
    with models.start("gpus", "--watch") as watching:
        assert b"GPU 0" in watching.stdout.readline()
        machine.hold(11, 1000, "firefox")
        assert any(b"firefox" in line for line, _ in zip(watching.stdout, range(100)))
        watching.send_signal(signal.SIGINT)
        assert watching.wait() == 130


def test_a_driver_with_only_the_first_process_calls(machine, monkeypatch, tmp_path):
    library, source = tmp_path / "old.so", PROJECT / "tests/run/nvml.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-DDRIVER_430", "-o", library, source], check=True)
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(library)))
    machine.add_card(4096).hold(11, 300, "Xorg", kind="G").hold(12, 700, "caffe").hold(13, 5, "x")
    machine.add_card(4096, no_process_memory=1).hold(14, 9, "y", card=1)
    first, second = gpus()
    assert first.free_bytes == 3091 * MIB
    assert [(it.pid, it.used_bytes // MIB) for it in first.processes] == [
        (12, 700),
        (11, 300),
        (13, 5),
    ]
    assert second.processes == (GpuProcess(14, "y", None),)


def test_a_mig_instance_has_its_cards_kind_and_its_own_memory(machine, pretend_caffe, monkeypatch):
    machine.add_card().add_card(80000, name="A100", capability=80, instance=5)
    machine.count = 5
    machine.add_card(5000, uuid="MIG-5abc", bus=None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-5abc")
    card = gpus()[0]
    assert (card.number, card.capability, card.free_bytes) == (0, (8, 0), 5000 * MIB)
    assert check(simple(), caffe=pretend_caffe(100, 200, 300)).peak_bytes == 300 * MIB


@pytest.mark.parametrize(
    ("other", "named", "capability"),
    [("A100", "MIG-5abc", (8, 0)), ("T4", "MIG-GPU-0abc/1/0", (8, 0)), ("T4", "MIG-5abc", None)],
)
def test_a_mig_instance_that_the_driver_does_not_list(
    machine, monkeypatch, other, named, capability
):
    machine.add_card(name="A100", capability=80).add_card(name=other)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", named)
    usable = [(card.capability, card.free_bytes) for card in gpus() if card.number is not None]
    assert usable == ([(capability, None)] if capability else [])

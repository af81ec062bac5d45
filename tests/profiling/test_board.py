import os

import pytest

from edgefuse.profiling.board import detect_board
from edgefuse.profiling.thermal import read_thermal, summarise_thermal
from tests.profiling import boards
from tests.profiling.boards import write


def test_a_jetson(root):
    boards.device_tree(root, "NVIDIA Jetson Orin Nano", "nvidia,p3767-0005", "nvidia,tegra234")
    write(root / "etc", nv_tegra_release="# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic")
    write(root / "var/lib/nvpmodel", status="pmode:0000")
    write(root / "proc", meminfo="MemTotal:        8388608 kB\nMemFree: 1 kB")
    board = detect_board(root)
    assert (board.family, board.soc, board.l4t) == ("jetson", "tegra234", "36.4.3")
    assert str(board).startswith("NVIDIA Jetson Orin Nano (")
    assert str(board).endswith("8.0 GB, JetPack 6, power mode 0)")
    assert "1424421012345" not in repr(board)


def test_a_pi(root):
    boards.device_tree(root, "Raspberry Pi 5 Model B", "raspberrypi,5-model-b", "brcm,bcm2712")
    board = detect_board(root)
    assert (board.family, board.soc, board.jetpack) == ("raspberry-pi", "bcm2712", None)


def test_a_pi_from_inside_a_container(root):
    write(root / "proc", cpuinfo="Serial\t\t: 10000000abcdef01\nModel\t\t: Raspberry Pi 4 Model B")
    board = detect_board(root)
    assert (board.family, board.name) == ("raspberry-pi", "Raspberry Pi 4 Model B")
    assert "abcdef01" not in repr(board)


def test_a_machine_that_says_nothing(root):
    assert detect_board(root).family == "other"
    thermal = summarise_thermal([read_thermal(root)])
    assert (thermal.peak_c, thermal.throttling) == (None, None)


def test_the_cpu_zone_is_chosen_by_type_and_false_zones_are_dropped(root):
    zones = {"AO-therm": 47.5, "CPU-therm": 44, "PMIC-Die": 100, "cv0-thermal": -256}
    boards.thermal_zones(root, zones)
    state = read_thermal(root)
    assert state.zones_c == {"AO-therm": 47.5, "CPU-therm": 44}
    assert state.temperature_c == 44


def test_a_zone_that_would_block_is_passed_over(root):
    boards.thermal_zones(root, {"cv0-thermal": 0, "gpu-thermal": 51})
    path = root / "sys/class/thermal/thermal_zone0/temp"
    path.unlink()
    os.mkfifo(path)
    silent_writer = os.open(path, os.O_RDWR)  # so that a read answers EAGAIN
    try:
        assert read_thermal(root).zones_c == {"gpu-thermal": 51}
    finally:
        os.close(silent_writer)


@pytest.mark.parametrize(
    ("masks", "seen"),
    [
        ((0x0, 0x0), []),
        ((0x50000, 0x50000), []),  # it happened before the run
        ((0x10000, 0x50000), ["throttled"]),  # between two looks
        ((0x50000, 0x50005, 0x50000), ["throttled", "undervoltage"]),
        ((0x0, 0xA000A), ["frequency capped", "soft temperature limit"]),
    ],
)
def test_only_throttling_within_the_run_counts(root, masks, seen):
    states = []
    for mask in masks:
        boards.vcgencmd(root, get_throttled=f"throttled={mask:#x}")
        states.append(read_thermal(root))
    assert summarise_thermal(states).throttling == tuple(seen)


def test_a_failing_vcgencmd_is_not_an_all_clear(root):
    boards.vcgencmd(root, 255, get_throttled="Can't open device file: /dev/vcio")
    alarm = write(root / "sys/class/hwmon/hwmon1", name="rpi_volt", in0_lcrit_alarm=0)
    assert read_thermal(root).throttling is None
    write(alarm, in0_lcrit_alarm=1)
    assert read_thermal(root).throttling == ["undervoltage"]


def test_a_limited_clock_is_throttling_and_a_fan_is_not(root):
    write(root / "sys/class/thermal/cooling_device0", type="pwm-fan", cur_state=3)
    clock = write(root / "sys/class/thermal/cooling_device1", type="cpufreq-cpu0", cur_state=0)
    assert read_thermal(root).throttling == []
    write(clock, cur_state=2)
    assert read_thermal(root).throttling == ["cpufreq-cpu0 limited"]


@pytest.mark.parametrize("counter", ["oc1_event_cnt", "oc2_event_cnt", "oc3_event_cnt"])
def test_an_orins_over_current_events_are_throttling(root, counter):
    before = dict.fromkeys(("oc1_event_cnt", "oc2_event_cnt", "oc3_event_cnt"), 40)
    hwmon = write(root / "sys/class/hwmon/hwmon3", name="soctherm_oc", oc1_throt_en=1, **before)
    states = [read_thermal(root), read_thermal(root)]
    assert summarise_thermal(states).throttling == ()
    write(hwmon, **{counter: 41})
    assert summarise_thermal([*states, read_thermal(root)]).throttling == ("over-current",)


def test_a_run_keeps_its_peak_and_intels_throttle_count(root):
    states = []
    for celsius, count in ((40, 7), (95, 7), (60, 8)):
        boards.thermal_zones(root, {"acpitz": 99, "x86_pkg_temp": celsius})
        write(root / "sys/devices/system/cpu/cpu0/thermal_throttle", core_throttle_count=count)
        states.append(read_thermal(root))
    thermal = summarise_thermal(states)
    assert (thermal.start_c, thermal.peak_c, thermal.end_c) == (40, 95, 60)
    assert thermal.throttling == ("throttled",)
    assert summarise_thermal(states[:2]).throttling == ()

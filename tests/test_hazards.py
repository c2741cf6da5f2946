"""The checks on compiled code catch a planted fault of each kind. `test_compile.py` runs them on every kernel."""

import pytest
from support import hazards
from support.sass import Code

PTX = "ld.global.b32; griddepcontrol.wait; wgmma.mma_async; wgmma.mma_async; wgmma.commit_group; st.global.b32;"
# A pipelined loop: each turn's wait leaves that turn's products running.
LOOP = """
UMOV UR6, 0x40
UMOV UR7, URZ
NOP before
LDS.128 R8, [R2]
HGMMA.64x16x16.F32.BF16 R24, R4, gdesc[UR4], R24
HGMMA.64x16x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0
WARPGROUP.DEPBAR.LE gsb0, 0x1
@P0 BRA 0x30
NOP between
WARPGROUP.DEPBAR.LE gsb0, 0x0
BAR.SYNC.DEFER_BLOCKING 0x0
STS [R2], R31
EXIT
"""


def found_in(source):
    lines = source.strip().splitlines()
    code = Code("\n".join(f"/*{16 * index:04x}*/ {line} ;" for index, line in enumerate(lines)))
    return hazards.of_wgmma(PTX, code, warps=8)


def test_sound_code_passes():
    assert found_in(LOOP) == []
    assert list(hazards.around_the_wait(PTX)) == []


@pytest.mark.parametrize(
    "sound, faulty, message",
    [
        ("gdesc[UR4], R24\n", "gdesc[UR4], R24, gsb0\n", "serialized"),
        ("LDS.128 R8", "LDS.128 R4", "operand is overwritten"),  # only by way of the branch back
        ("NOP between", "IMAD.WIDE R3, R0, R1, R2", "operand is overwritten"),
        ("NOP between", "FMUL R0, R31, R1", "accumulator is touched"),
        ("WARPGROUP.DEPBAR.LE gsb0, 0x0", "@P1 WARPGROUP.DEPBAR.LE gsb0, 0x0", "accumulator is touched"),
        (
            "UMOV UR6, 0x40\nUMOV UR7, URZ\nNOP before",
            "UMOV UR6, 0x40\n@P1 BRA 0x30\nUMOV UR7, URZ",
            "UR7 may be unset",
        ),
        ("BAR.SYNC.DEFER_BLOCKING 0x0", "NOP", "no barrier"),
    ],
)
def test_a_fault_around_a_wgmma_is_found(sound, faulty, message):
    found = found_in(LOOP.replace(sound, faulty))
    assert found and all(message in line for line in found)


@pytest.mark.parametrize(
    "sound, faulty, message",
    [
        ("griddepcontrol.wait", "", "no wait"),
        ("ld.global", "atom.global.gpu.acq_rel.add", "a write before"),
        ("ld.global", "st.global", "a write before"),
        ("ld.global", "ld.global.nc", "non-coherent"),
    ],
)
def test_a_fault_around_the_dependent_launch_wait_is_found(sound, faulty, message):
    (found,) = hazards.around_the_wait(PTX.replace(sound, faulty))
    assert message in found

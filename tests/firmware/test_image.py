"""The bytes that get flashed. Emulation skips the ROM, so nothing else checks what the ROM reads."""

import struct
import subprocess

FLASH = 0x00200000


def test_the_boot_configuration_keeps_the_bootloader_reachable(image):
    flash = image.read_bytes()
    assert len(flash) == 512 * 1024
    backdoor, invalid, vectors, locks = struct.unpack("<III32s", flash[-44:])
    assert backdoor == 0xF3FFFFFF
    assert invalid == 0
    assert vectors == FLASH
    assert locks == b"\xff" * 32


def test_the_vector_table_starts_the_image(image):
    flash = image.read_bytes()
    vectors = struct.unpack_from("<158I", flash)
    assert 0x20000000 < vectors[0] <= 0x20008000 and vectors[0] % 8 == 0
    for reset_fault_or_interrupt in (1, 2, 3, 15, 16 + 5, 16 + 141):
        handler = vectors[reset_fault_or_interrupt]
        assert FLASH < handler < FLASH + 16 * 1024 and handler % 2 == 1  # Thumb code


def test_it_fits_its_budget_and_has_no_heap(image):
    elf = image.with_suffix(".elf")
    text, data, bss = map(int, subprocess.check_output(["arm-none-eabi-size", elf]).split()[6:9])
    assert text + data <= 16 * 1024
    assert data + bss <= 8 * 1024  # the stack is part of it
    assert set(image.read_bytes()[16 * 1024 : -44]) == {0xFF}
    symbols = subprocess.check_output(["arm-none-eabi-nm", elf], text=True)
    assert "bridge_step" in symbols and "malloc" not in symbols and "sbrk" not in symbols

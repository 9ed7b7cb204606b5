# Builds the radio bridge for the Zolertia RE-Mote rev B; see docs/guide/hardware.md.

BUILD ?= build
CROSS ?= arm-none-eabi-
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' ../pyproject.toml)

CORE := $(wildcard core/*.c)
BOARD := $(wildcard cc2538/*.c)
FAKE_BOARD := ../tests/firmware/fake_board.c
SHARED := $(CORE) $(wildcard core/*.h) Makefile ../pyproject.toml
FLAGS := -std=c11 -g -Wall -Wextra -Wpedantic -Wconversion -Wshadow -Werror -Icore -DGOTL_VERSION='"$(VERSION)"'

.PHONY: all clean
.DELETE_ON_ERROR:

all: $(BUILD)/bridge.bin

$(BUILD)/bridge.elf: $(SHARED) $(BOARD) cc2538/cc2538.h cc2538/cc2538.ld | $(BUILD)
	@command -v $(CROSS)gcc >/dev/null || { \
	    echo "$(CROSS)gcc is missing: apt install gcc-arm-none-eabi libnewlib-arm-none-eabi" >&2; exit 1; }
	$(CROSS)gcc $(FLAGS) -Os -mcpu=cortex-m3 -mthumb -Wstack-usage=320 -nostartfiles --specs=nano.specs \
	    -T cc2538/cc2538.ld -Wl,--gc-sections,--print-memory-usage $(CORE) $(BOARD) -o $@

# The boot configuration is at the very end of flash; 0xFF in between is what erased flash holds.
$(BUILD)/bridge.bin: $(BUILD)/bridge.elf
	$(CROSS)objcopy -O binary --gap-fill 0xFF $< $@

# The core for this machine, on a scripted board, which the tests drive.
$(BUILD)/bridge-host: $(SHARED) $(FAKE_BOARD) | $(BUILD)
	$(CC) $(FLAGS) -O1 -fsanitize=address,undefined -fno-sanitize-recover=all $(CORE) $(FAKE_BOARD) -o $@

$(BUILD):
	mkdir -p $@

clean:
	rm -rf $(BUILD)

# Builds the output of `gotl model export` for checking; see docs/guide/hardware.md.

EXPORT ?= ../../gotl-c
CROSS ?= arm-none-eabi-

SOURCES := $(wildcard $(EXPORT)/gotl*.[ch]) Makefile
FLAGS := -std=c99 -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wdouble-promotion -Werror -I$(EXPORT)
M3 := $(CROSS)gcc $(FLAGS) -Os -mcpu=cortex-m3 -mthumb

.PHONY: size
.DELETE_ON_ERROR:

size: $(EXPORT)/alone.elf
	@$(CROSS)size $<

$(EXPORT)/m3.o: $(SOURCES)
	$(M3) -ffreestanding -c $(EXPORT)/gotl.c -o $@

# Every function and the compiler's float helpers, with no C library to lean on. Sections are collected as in
# any firmware; otherwise the linker keeps two copies of libgcc's multiplication.
$(EXPORT)/alone.elf: $(EXPORT)/m3.o
	$(M3) -nostdlib -Wl,-e,gotl_init,--gc-sections $< -lgcc -o $@

# For QEMU's mps2-an385.
$(EXPORT)/replay.elf: $(EXPORT)/m3.o replay.c mps2.c meter.h
	$(M3) --specs=rdimon.specs -Wl,--section-start=.vectors=0 replay.c mps2.c $< -o $@

$(EXPORT)/replay: $(SOURCES) replay.c meter.h
	$(CC) $(FLAGS) -O1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all \
	    replay.c $(EXPORT)/gotl.c -o $@

$(EXPORT)/example: $(SOURCES) $(EXPORT)/example.c
	$(CC) $(FLAGS) -O2 $(EXPORT)/example.c $(EXPORT)/gotl.c -o $@

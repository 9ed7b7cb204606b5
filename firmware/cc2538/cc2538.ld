/* The chip has 512 KiB of flash and 32 KiB of RAM. These lengths are the bridge's budget. */
MEMORY
{
    FLASH (rx) : ORIGIN = 0x00200000, LENGTH = 16K
    BOOT_CONFIGURATION (r) : ORIGIN = 0x0027FFD4, LENGTH = 44
    RAM (rw) : ORIGIN = 0x20004000, LENGTH = 8K
}

ENTRY(reset_handler)

SECTIONS
{
    .text : {
        KEEP(*(.vectors))
        *(.text* .rodata*)
    } > FLASH

    .ARM.exidx : { *(.ARM.exidx*) } > FLASH

    /* Lowest, so that it grows away from the variables. */
    .stack (NOLOAD) : {
        . += 1536;
        stack_top = .;
    } > RAM

    .bss (NOLOAD) : {
        bss_start = .;
        *(.bss* COMMON)
        bss_end = .;
    } > RAM

    .data : ALIGN(4) {
        data_start = .;
        *(.data*)
        data_end = .;
    } > RAM AT > FLASH
    data_load = LOADADDR(.data);

    .boot_configuration : { KEEP(*(.boot_configuration)) } > BOOT_CONFIGURATION
}

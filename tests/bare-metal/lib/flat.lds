ENTRY(start)

SECTIONS {
	. = 4M;
	.text : { *(.multiboot) *(.text*) *(.rodata*) }
	.data : { *(.data*) }
	.bss : { *(.bss*) }
}

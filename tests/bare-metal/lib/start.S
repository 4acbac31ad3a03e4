/* Runs main() in flat 32-bit mode, and hands its result to the exit port. */
	.set MAGIC, 0x1badb002

	.section .multiboot, "a"
	.long MAGIC, 0, -MAGIC

	.text
	.globl start
start:
	mov $stack_top, %esp
	call main
	out %eax, $0xf4
	hlt

	.bss
	.balign 16
	.space 65536
stack_top:

	.section .note.GNU-stack, "", @progbits

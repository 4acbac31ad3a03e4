/* A guest that leaves its devices alone. */
int main(void)
{
	for (;;)
		__asm__ volatile("hlt");
}

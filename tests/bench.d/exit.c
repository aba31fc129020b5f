/* The baselines' PID 1, which ends the VM at once with the code 0x30, under any kernel. */
#include <linux/reboot.h>
#include <sys/io.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(void)
{
	if (!ioperm(0xf4, 1, 1))
		outb(0x30, 0xf4);
	return syscall(SYS_reboot, LINUX_REBOOT_MAGIC1, LINUX_REBOOT_MAGIC2,
		       LINUX_REBOOT_CMD_RESTART2, "tcx:30");
}

/*
 * PID 1 for tests/boot. The root disk's serial number says what to do:
 *
 *   tcx:NN     restart with that very command
 *   panic      exit, which PID 1 may not
 *   devices:N  expect N processors, and get an answer from every device
 *   tables     expect the host's DSDT, SSDT, PSDT and OSDT to have arrived
 *   bounce     expect the disk's DMA to go through bounce buffers
 *   variables  expect the kernel's EFI stub to have found no Secure Boot variable
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/reboot.h>
#include <net/if.h>
#include <netinet/if_ether.h>
#include <netpacket/packet.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/klog.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <linux/vm_sockets.h>

enum {
	PASSED = 0x30,
	NO_ORDER = 0x41,
	BAD_CPUS = 0x42,
	BAD_VSOCK = 0x43,
	BAD_SCSI = 0x44,
	BAD_NET = 0x45,
	NO_TABLES = 0x46,
	NOT_BOUNCED = 0x47,
	SAW_VARIABLES = 0x48,
};

static void restart(const char *command)
{
	syscall(SYS_reboot, LINUX_REBOOT_MAGIC1, LINUX_REBOOT_MAGIC2, LINUX_REBOOT_CMD_RESTART2,
		command);
}

static void stop(int code)
{
	char command[8];

	snprintf(command, sizeof(command), "tcx:%02x", code);
	restart(command);
}

static void require(bool holds, int code)
{
	if (!holds)
		stop(code);
}

static bool reads(int fd, const char *expected)
{
	char found[16] = "";

	return read(fd, found, strlen(expected)) > 0 && !strcmp(found, expected);
}

static bool logged(const char *text)
{
	enum { READ_ALL = 3 };
	static char log[1 << 18];

	return klogctl(READ_ALL, log, sizeof(log) - 1) > 0 && strstr(log, text);
}

/*
 * The DMA layer limits a device's segments to the largest bounce buffer, 256 KiB, only if it
 * bounces that device's transfers. This program was itself read from that device.
 */
static bool disk_is_bounced(void)
{
	return reads(open("/sys/block/vda/queue/max_segment_size", O_RDONLY), "262144\n");
}

/* The host answers only once it has plugged in the disk. */
static bool vsock_answers(void)
{
	struct sockaddr_vm host = {
		.svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_HOST, .svm_port = 1024,
	};
	int fd = socket(AF_VSOCK, SOCK_STREAM, 0);

	return !connect(fd, (struct sockaddr *)&host, sizeof(host)) && reads(fd, "plugged");
}

static bool scsi_answers(void)
{
	for (int tries = 0; tries < 600; tries++, usleep(50000)) {
		int fd = open("/dev/sda", O_RDONLY);

		if (fd >= 0)
			return reads(fd, "hot-plugged");
	}
	return false;
}

/* Asks for the address of the gateway that QEMU's user network plays. */
static bool network_answers(void)
{
	struct ifreq up = { .ifr_name = "eth0", .ifr_flags = IFF_UP };
	struct sockaddr_ll everyone = {
		.sll_family = AF_PACKET, .sll_protocol = htons(ETH_P_ARP),
		.sll_ifindex = if_nametoindex("eth0"),
		.sll_halen = ETH_ALEN, .sll_addr = "\xff\xff\xff\xff\xff\xff",
	};
	struct ether_arp arp = {
		.ea_hdr = { htons(ARPHRD_ETHER), htons(ETH_P_IP), ETH_ALEN, 4, htons(ARPOP_REQUEST) },
		.arp_spa = { 10, 0, 2, 15 }, .arp_tpa = { 10, 0, 2, 2 },
	};
	struct timeval second = { .tv_sec = 1 };
	struct ether_arp reply;
	int fd = socket(AF_PACKET, SOCK_DGRAM, htons(ETH_P_ARP));

	if (ioctl(fd, SIOCSIFFLAGS, &up) ||
	    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &second, sizeof(second)))
		return false;
	for (int tries = 0; tries < 20; tries++) {
		sendto(fd, &arp, sizeof(arp), 0, (struct sockaddr *)&everyone, sizeof(everyone));
		if (recv(fd, &reply, sizeof(reply), 0) > 0 && reply.arp_op == htons(ARPOP_REPLY))
			return true;
	}
	return false;
}

int main(void)
{
	char order[32] = "";
	int cpus;

	require(!mount("sysfs", "/sys", "sysfs", 0, NULL) &&
		read(open("/sys/block/vda/serial", O_RDONLY), order, sizeof(order) - 1) > 0, NO_ORDER);

	if (!strcmp(order, "panic"))
		return 0;
	if (sscanf(order, "devices:%d", &cpus) == 1) {
		require(sysconf(_SC_NPROCESSORS_ONLN) == cpus, BAD_CPUS);
		require(vsock_answers(), BAD_VSOCK);
		require(scsi_answers(), BAD_SCSI);
		require(network_answers(), BAD_NET);
		stop(PASSED);
	}
	if (!strcmp(order, "tables")) {
		require(logged("Override [DSDT-PLANTED") &&
			!access("/sys/firmware/acpi/tables/SSDT", F_OK) &&
			!access("/sys/firmware/acpi/tables/PSDT", F_OK) &&
			!access("/sys/firmware/acpi/tables/OSDT", F_OK), NO_TABLES);
		stop(PASSED);
	}
	if (!strcmp(order, "bounce"))
		stop(disk_is_bounced() ? PASSED : NOT_BOUNCED);
	if (!strcmp(order, "variables"))
		stop(logged("Secure boot disabled") ? PASSED : SAW_VARIABLES);
	restart(order);
}

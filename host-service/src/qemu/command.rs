//! QEMU's command line. It names no path: every file and socket is an inherited descriptor.

use std::os::fd::RawFd;

use crate::platform::Machine;

/// Confidential machines default to this, and simulated ones must match them.
const VIRTIO: &str = "disable-legacy=on,iommu_platform=on";
/// Told of these, a guest copies a byte at a time, and walks a fifth level of page tables.
const SLOW_TO_EMULATE: &str = ",erms=off,fsrm=off,fsrs=off,fsrc=off,fzrm=off,la57=off";
/// 32 requests of 128 KiB, so that the disks take at most half of the guest's bounce buffers.
const DISK_QUEUE: &str = "num_queues=1,virtqueue_size=32,max_sectors=256";
/// The same for the root, whose requests then have at most six pieces of 256 KiB. Its kernel would read 4 MiB at
/// a time, and try for ever if that much is never free.
const ROOT_QUEUE: &str = "queue-size=8";

#[derive(Debug)]
pub struct Plan {
    pub name: String,
    pub machine: Machine,
    pub memory_mib: u32,
    pub vcpus: u32,
    pub kvm: Option<RawFd>,
    /// Under emulation, the room for translated code. A boot fills it.
    pub code_cache_mib: u32,
    pub firmware: RawFd,
    pub kernel: RawFd,
    pub cmdline: String,
    pub root: RawFd,
    pub vsock: VsockDevice,
    /// A container VM's. With it comes the controller for its disks.
    pub tap: Option<RawFd>,
    /// A listening socket.
    pub qmp: RawFd,
    /// A listening socket.
    pub console: Option<RawFd>,
}

#[derive(Debug)]
pub enum VsockDevice {
    Kernel { device: RawFd, cid: u32 },
    Backend { socket: RawFd },
}

impl Plan {
    pub fn arguments(&self) -> Vec<String> {
        let mut arguments = Vec::from(["-nodefaults", "-no-user-config", "-no-reboot"].map(String::from));
        let options = [self.machine(), self.boot(), self.devices()].concat();
        arguments.extend(options.into_iter().flat_map(|(option, value)| [option.into(), value]));
        arguments
    }

    fn machine(&self) -> Vec<(&'static str, String)> {
        let properties: String =
            self.machine.properties.iter().map(|property| format!(",{property}")).collect();
        let mut options = vec![
            ("-name", self.name.clone()),
            ("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny".into()),
            ("-display", "none".into()),
            (
                "-machine",
                format!(
                    "q35,memory-backend=ram,smm=off,sata=off,smbus=off,usb=off,vmport=off,i8042=off{properties}"
                ),
            ),
            (
                "-cpu",
                format!("{}{}", self.machine.cpu, if self.kvm.is_none() { SLOW_TO_EMULATE } else { "" }),
            ),
            ("-smp", self.vcpus.to_string()),
            ("-m", format!("{}M", self.memory_mib)),
            ("-object", format!("memory-backend-memfd,id=ram,size={}M,share=on", self.memory_mib)),
        ];
        options.extend(self.machine.objects.iter().map(|object| ("-object", object.clone())));
        match self.kvm {
            Some(kvm) => options.extend([
                ("-add-fd", format!("fd={kvm},set=0")),
                ("-accel", "kvm,device=/dev/fdset/0".into()),
            ]),
            None => options.push(("-accel", format!("tcg,tb-size={}", self.code_cache_mib))),
        }
        options
    }

    fn boot(&self) -> Vec<(&'static str, String)> {
        vec![
            ("-bios", format!("/proc/self/fd/{}", self.firmware)),
            ("-kernel", format!("/proc/self/fd/{}", self.kernel)),
            ("-append", self.cmdline.clone()),
            ("-add-fd", format!("fd={},set=1", self.root)),
            ("-blockdev", "driver=file,node-name=root,filename=/dev/fdset/1,read-only=on,locking=off".into()),
            ("-device", format!("virtio-blk-pci,drive=root,rerror=report,{ROOT_QUEUE},{VIRTIO}")),
        ]
    }

    fn devices(&self) -> Vec<(&'static str, String)> {
        let mut options = vec![
            ("-device", "isa-debug-exit,iobase=0xf4,iosize=4".into()),
            ("-chardev", format!("socket,id=qmp,fd={},server=on,wait=off", self.qmp)),
            ("-qmp", "chardev:qmp".into()),
        ];
        match self.vsock {
            VsockDevice::Kernel { device, cid } => options
                .push(("-device", format!("vhost-vsock-pci,vhostfd={device},guest-cid={cid},{VIRTIO}"))),
            VsockDevice::Backend { socket } => options.extend([
                ("-chardev", format!("socket,id=vsock,fd={socket}")),
                ("-device", format!("vhost-user-vsock-pci,chardev=vsock,{VIRTIO}")),
            ]),
        }
        if let Some(tap) = self.tap {
            options.extend([
                // The agent scans for each disk. Told of them, its kernel would probe one while the next
                // interrupts it, and could leave it with no size.
                ("-device", format!("virtio-scsi-pci,id=scsi,hotplug=off,{DISK_QUEUE},{VIRTIO}")),
                ("-netdev", format!("tap,id=net,fd={tap}")),
                ("-device", format!("virtio-net-pci,netdev=net,romfile=,{VIRTIO}")),
            ]);
        }
        if let Some(console) = self.console {
            options.extend([
                ("-chardev", format!("socket,id=console,fd={console},server=on,wait=off")),
                ("-serial", "chardev:console".into()),
            ]);
        }
        options
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan() -> Plan {
        Plan {
            name: "tcx-a".into(),
            machine: Machine { properties: Vec::new(), cpu: "max".into(), objects: Vec::new() },
            memory_mib: 512,
            vcpus: 2,
            kvm: None,
            code_cache_mib: 64,
            firmware: 10,
            kernel: 11,
            cmdline: "a=\"b,c d\" ro".into(),
            root: 12,
            vsock: VsockDevice::Backend { socket: 13 },
            tap: Some(14),
            qmp: 15,
            console: None,
        }
    }

    fn values(plan: &Plan, option: &str) -> Vec<String> {
        plan.arguments().windows(2).filter(|pair| pair[0] == option).map(|pair| pair[1].clone()).collect()
    }

    #[test]
    fn qemu_is_sandboxed_and_opens_no_path() {
        let plan = Plan { kvm: Some(16), console: Some(17), ..plan() };
        assert!(values(&plan, "-sandbox")[0].starts_with("on,"));
        for argument in plan.arguments() {
            assert!(
                !argument.replace("/proc/self/fd/", "").replace("/dev/fdset/", "").contains('/'),
                "{argument}"
            );
        }
    }

    #[test]
    fn the_command_line_is_passed_as_it_was_measured() {
        assert_eq!(values(&plan(), "-append"), ["a=\"b,c d\" ro"]);
    }

    #[test]
    fn every_virtio_device_goes_through_bounce_buffers() {
        for vsock in [VsockDevice::Backend { socket: 13 }, VsockDevice::Kernel { device: 13, cid: 9 }] {
            let devices = values(&Plan { vsock, ..plan() }, "-device");
            assert_eq!(devices.iter().filter(|device| device.ends_with(VIRTIO)).count(), devices.len() - 1);
        }
    }

    #[test]
    fn a_read_of_the_root_fits_into_the_bounce_buffers() {
        let devices = values(&plan(), "-device");
        assert!(
            devices.iter().any(|device| device.contains("drive=root,") && device.contains(",queue-size=8,"))
        );
    }

    #[test]
    fn the_guest_is_not_told_of_new_disks() {
        assert!(
            values(&plan(), "-device")
                .iter()
                .any(|device| device.starts_with("virtio-scsi-pci,id=scsi,hotplug=off"))
        );
    }

    #[test]
    fn the_root_vm_has_no_network_and_a_release_vm_no_console() {
        let line = Plan { tap: None, ..plan() }.arguments().join(" ");
        assert!(["net", "scsi", "serial"].iter().all(|word| !line.contains(word)), "{line}");
    }

    #[test]
    fn a_platform_adds_its_object_and_kvm_replaces_emulation() {
        let machine = Machine {
            properties: vec!["confidential-guest-support=c".into()],
            cpu: "host".into(),
            objects: vec!["tdx-guest,id=c".into()],
        };
        let plan = Plan { machine, kvm: Some(16), ..plan() };
        assert!(values(&plan, "-machine")[0].ends_with(",confidential-guest-support=c"));
        assert_eq!(values(&plan, "-object")[1], "tdx-guest,id=c");
        assert_eq!(values(&plan, "-cpu"), ["host"]);
        assert_eq!(values(&plan, "-accel"), ["kvm,device=/dev/fdset/0"]);
    }
}

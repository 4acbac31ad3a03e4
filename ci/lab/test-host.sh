# shellcheck shell=bash disable=SC2034,SC2154 # boot-host shares its variables with this file
# The devices and the traffic peer of the hosts that tests run on.

memory=5G
edu=edu,dma_mask=0xffffffffffff
cmdline+=' hugepagesz=1G hugepages=1'

# add_serial SLOT PORTS VECTORS. Only the last port is there, and its queues have the highest vectors in use.
add_serial() {
    devices+=(
        -device "virtio-serial-pci,id=serial$1,addr=$1,max_ports=$2,vectors=$3,disable-legacy=on,iommu_platform=on"
        -chardev "file,path=/dev/null,id=sink$1" -device "virtserialport,bus=serial$1.0,nr=$(($2 - 1)),chardev=sink$1"
    )
}

case $host in
narrow)
    iommu=intel-iommu,intremap=on,eim=on,aw-bits=39,device-iotlb=on
    cmdline+=' vfio_iommu_type1.dma_entry_limit=1024'
    # Buses that can be reset: one with an e1000e, one with two edu functions, and one with a device that has ATS.
    # shellcheck disable=SC2054 # the commas are QEMU's
    devices+=(
        -device pcie-root-port,id=nic_port,chassis=1,addr=a -device e1000e,bus=nic_port,romfile=
        -device pcie-root-port,id=edu_port,chassis=2,addr=b
        -device edu,bus=edu_port,addr=0.0,multifunction=on -device edu,bus=edu_port,addr=0.1
        -device pcie-root-port,id=ats_port,chassis=3,addr=c -device virtio-rng-pci,bus=ats_port,iommu_platform=on,ats=on
    )
    # Two NUMA nodes. The second has the last CPU, and a PCI root with an edu device.
    # shellcheck disable=SC2054 # the commas are QEMU's
    last_devices+=(
        -object memory-backend-ram,id=near,size=3G -numa node,nodeid=0,cpus=0-1,memdev=near
        -object memory-backend-ram,id=far,size=2G -numa node,nodeid=1,cpus=2,memdev=far
        -device pxb-pcie,id=far_root,bus_nr=0x80,numa_node=1,bus=pcie.0,addr=d
        -device pcie-root-port,id=far_port,chassis=4,bus=far_root -device "$edu,bus=far_port"
    )
    sockets=$cpus
    ;;
unremapped)
    iommu=intel-iommu,intremap=off,aw-bits=48
    # It gets no x2APIC, so another CPU could lose a write to its APIC while a BAR changes, and never tick again.
    cpus=1
    ;;
wide)
    # A CPU has about 200 interrupt vectors.
    cpus=7
    add_serial d 490 1024
    ;;
fleet)
    ci/lab/make-pod-image "$share"
    # shellcheck disable=SC2054 # the commas are QEMU's
    devices+=(-drive if=none,id=fleet,file=/cache/fleet.img,format=raw,readonly=on -device "virtio-blk-pci,drive=fleet,serial=fleet,addr=1c,$by_ports")
    ;;
amd)
    # Debian's own QEMU does not translate for this IOMMU.
    qemu=(env LD_LIBRARY_PATH=/opt/backports/usr/lib/x86_64-linux-gnu /opt/backports/usr/bin/qemu-system-x86_64)
    qemu+=(-plugin "$share/deliver-once.so")
    iommu=amd-iommu,intremap=on,xtsup=on,dma-remap=on
    edu=edu,dma_mask=0xffffffffffffffff
    cpus=1
    ;;
esac

# Port 7 returns what it was sent once the sender has finished, and port 8 at once; port 9 discards it; port 19 never stops sending.
iperf3 --server </dev/null >/dev/null 2>&1 &
# shellcheck disable=SC2016 # socat's shell expands it
socat -t 120 TCP-LISTEN:7,fork,reuseaddr SYSTEM:'cat >/tmp/$$; cat /tmp/$$; rm /tmp/$$' </dev/null 2>/dev/null &
socat -t 120 TCP-LISTEN:8,fork,reuseaddr EXEC:cat </dev/null 2>/dev/null &
socat -u TCP-LISTEN:9,fork,reuseaddr OPEN:/dev/null </dev/null 2>/dev/null &
socat -U TCP-LISTEN:19,fork,reuseaddr OPEN:/dev/zero </dev/null 2>/dev/null &
socat UDP-RECVFROM:7,fork EXEC:cat </dev/null 2>/dev/null &
# From a connection to port 20 until one to port 21, every NIC is pinged.
socat -u TCP-LISTEN:20,fork,reuseaddr SYSTEM:'(busybox ping -i 0.2 -w 180 10.0.0.255 >/dev/null &)' </dev/null 2>/dev/null &
socat -u TCP-LISTEN:21,fork,reuseaddr SYSTEM:'pkill -x busybox' </dev/null 2>/dev/null &

for disk in nvme sata usb scsi; do
    seq 500000 >"$share/$disk.img"
    truncate -s 4M "$share/$disk.img"
done
truncate -s 512M /tmp/swap.img
# 32 MiB, and 8 bytes of protection information for each block.
truncate -s $((8192 * (4096 + 8))) /tmp/checked.img

add_nic igb igb 3
add_nic e1000e e1000e 4
if [ "$host" = wide ]; then add_serial 8 510 1024; else add_serial 8 11 32; fi
if [ "$host" = twin ]; then
    add_nic igb igb2 b
    add_nic e1000e e1000e2 a
    # QEMU's vmxnet3 forgets the address that its driver has given it.
    add_nic vmxnet3 vmxnet3 c mac=52:54:00:00:00:0c
    add_nic vmxnet3 vmxnet32 e mac=52:54:00:00:00:0c
    add_nic virtio-net-pci virtio d disable-legacy=on,iommu_platform=on
    add_nic virtio-net-pci virtio2 16 disable-legacy=on,iommu_platform=on
fi
if [ "$host" = standard ]; then
    add_nic vmxnet3 vmxnet3 c
    add_nic virtio-net-pci virtio d disable-legacy=on,iommu_platform=on
    add_nic e1000 e1000 18
    add_nic rtl8139 rtl8139 19
    add_nic pcnet pcnet e
    add_nic virtio-net-pci paired 16.0 disable-legacy=on,iommu_platform=on,multifunction=on
    devices+=(-device "$edu,addr=16.1")
    # shellcheck disable=SC2054 # the commas are QEMU's
    devices+=(
        -device ich9-ahci,id=sata,addr=1a
        -drive "if=none,id=sata_disk,file=$share/sata.img,format=raw" -device ide-hd,drive=sata_disk,bus=sata.0
        -drive if=none,id=swap,file=/tmp/swap.img,format=raw -device ide-hd,drive=swap,bus=sata.1
        -device megasas,id=scsi,addr=f
        -drive "if=none,id=scsi_disk,file=$share/scsi.img,format=raw" -device scsi-hd,drive=scsi_disk,bus=scsi.0
        -device qemu-xhci,id=usb,addr=1b
        -drive "if=none,id=usb_disk,file=$share/usb.img,format=raw" -device usb-storage,drive=usb_disk,bus=usb.0
    )
fi
# shellcheck disable=SC2054 # the commas are QEMU's
devices+=(
    -device "$edu,addr=5" -device "$edu,addr=6"
    # Two functions without ACS: one IOMMU group.
    -device "$edu,addr=7.0,multifunction=on" -device "$edu,addr=7.1"
    -drive "if=none,id=spare,file=$share/nvme.img,format=raw" -device nvme,drive=spare,serial=spare,addr=9,id=nvme,msix_qsize=1000
    -drive if=none,id=checked,file=/tmp/checked.img,format=raw
    -device nvme-ns,drive=checked,bus=nvme,nsid=2,logical_block_size=4096,physical_block_size=4096,ms=8,pi=1
)

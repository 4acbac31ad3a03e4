# shellcheck shell=bash disable=SC2034,SC2154 # boot-host shares its variables with this file
# The benchmark's emulated hosts, which are called TOOL-DRIVER. Each has a NIC of its own, through which it asks the peer for load.

memory=8G
mapfile -t cores < <(taskset -cp $$ | sed 's/.* //' | tr , '\n' | awk -F - '{ for (n = $1; n <= $NF; n++) print n }')
taskset -cp "${cores[0]}" $$ >/dev/null

# The emulator's thread of this name gets a core to itself, if there is one. The peer stays on the first.
move_thread() {
    until thread=$(grep -lsx "$1" /proc/[0-9]*/task/*/comm | cut -d / -f 5); do sleep 0.1; done
    taskset -cp "${cores[$2]:-${cores[0]}}" "$thread" >/dev/null
}

add_disk() {
    devices+=(-blockdev "null-co,node-name=disk$1,size=1073741824" -device "nvme,drive=disk$1,serial=$1,addr=$1")
}

# A timed host has a NIC for each contender, so that their trials can alternate without a boot between them.
case $host in
timed-e1000e) for slot in 3 4 5 6 7 8 9 a b c d e f 13 14 15 16 17 18 19; do add_nic e1000e "nic$slot" $slot; done ;;
timed-igb)
    # An igb takes further slots of its bus, so they go behind ports: in pairs, because each port needs I/O space.
    # Even that is too much for SeaBIOS. This firmware leaves BARs to Linux.
    devices+=(-bios qboot.rom)
    cmdline+=' pci=noari'
    for slot in 3 4 5 6 7 8 9 a b c; do
        devices+=(-device "pcie-root-port,id=port$slot,addr=$slot,chassis=0x$slot,hotplug=off")
        for function in 0 1; do add_nic igb "nic$slot$function" 0.$function "bus=port$slot,multifunction=on"; done
    done
    ;;
timed-nvme) add_disk 3 && add_disk 4 ;;
meter-nvme) add_disk 3 ;;
moving) add_nic igb nic 3 ;;
*)
    model=${host#*-} properties=
    [ "$model" != virtio_net ] || model=virtio-net-pci properties=,disable-legacy=on,iommu_platform=on
    add_nic "$model" nic 8 "id=measured$properties"
    # Forwarded packets leave through this one, and go no further.
    add_nic "$model" onward d "id=onward$properties"
    ip link set onward nomaster
    ;;
esac
add_nic virtio-net-pci control 2 "$by_ports"

priority=()
if [[ $host = timed-* ]]; then
    # CPU 1 runs the guests, and CPU 2 their second vCPUs.
    move_thread 'CPU 1/TCG' 1 &
    move_thread 'CPU 2/TCG' 2 &
else
    # Time is an instruction a nanosecond, so that timers come as seldom as on hardware.
    clock=(-accel "tcg,thread=single" -icount shift=0)
    # That clock cannot be read through an x2APIC. With this family and without erms, Linux clears a page by one
    # string instruction, as on hardware, but in words, which the emulator does faster.
    cpu_model+=,x2apic=off,erms=off,family=16
    iommu=${iommu/eim=on/eim=off}
fi
if [[ $host = moving ]]; then
    # The clock skips the time in which all CPUs are idle, so that no real time gets into it.
    clock[-1]+=,sleep=off
    clock+=(-plugin "$share/bin/ringfence_meter")
    # A host's console is not on a move's path, unless it is an emulated serial port.
    cmdline+=' quiet kvm.halt_poll_ns=0 kvm.lapic_timer_advance=0'
    return
elif [[ $host = meter-* ]]; then
    clock+=(-plugin "$share/bin/ringfence_meter,into=$share/counts")
    cmdline+=' nokaslr isolcpus=1,2 irqaffinity=0 kvm.halt_poll_ns=0 kvm.lapic_timer_advance=0'
    # Else a vCPU would not give way to a thread of another session, whatever their priorities.
    cmdline+=' noautogroup'
    # This machine's default may pace by the real clock.
    sysctl -q net.ipv4.tcp_congestion_control=reno net.ipv4.tcp_slow_start_after_idle=0 net.ipv4.tcp_early_retrans=0
    priority=(chrt --fifo 2)
    move_thread 'ALL CPUs/TCG' 1 &
    "${priority[@]}" socat TCP-LISTEN:7071,bind=10.0.0.1,fork \
        "EXEC:bench/scripts/take-turns ${cores[0]} ${cores[1]:-${cores[0]}},stderr" </dev/null &
fi

tools=/cache/bench-tools/usr
PATH=$PATH:$tools/bin LD_LIBRARY_PATH=$tools/lib/x86_64-linux-gnu "${priority[@]}" bench/scripts/peer 10.0.0.1 </dev/null &

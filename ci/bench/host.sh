# shellcheck shell=bash disable=SC2034,SC2154 # boot-host shares its variables with this file
# The benchmark's emulated host. It has a NIC for each contender, so that their trials can alternate
# without a boot between them, and one of its own, through which it asks the peer for load.

memory=8G
if [ "$host" = bench-e1000e ]; then
    for slot in 3 4 5 6 7 8 9 a b c d e f 13 14 15 16 17 18 19; do add_nic e1000e "nic$slot" $slot; done
else
    # An igb takes further slots of its bus, so they go behind ports: in pairs, because each port needs I/O space.
    # Even that is too much for SeaBIOS. This firmware leaves BARs to Linux.
    devices+=(-bios qboot.rom)
    cmdline+=' pci=noari'
    for slot in 3 4 5 6 7 8 9 a b c; do
        devices+=(-device "pcie-root-port,id=port$slot,addr=$slot,chassis=0x$slot,hotplug=off")
        for function in 0 1; do add_nic igb "nic$slot$function" 0.$function "bus=port$slot,multifunction=on"; done
    done
fi
add_nic virtio-net-pci control 2 "$by_ports"

# The emulated CPU 1 runs the guests, and gets a core to itself. CPU 2 runs their second vCPUs, and gets
# another if there is one. The rest of the emulator and the peer stay on the first.
mapfile -t cores < <(taskset -cp $$ | sed 's/.* //' | tr , '\n' | awk -F - '{ for (n = $1; n <= $NF; n++) print n }')
taskset -cp "${cores[0]}" $$ >/dev/null
for cpu in 1 2; do
    {
        until thread=$(grep -lsx "CPU $cpu/TCG" /proc/[0-9]*/task/*/comm | cut -d / -f 5); do sleep 0.1; done
        taskset -cp "${cores[cpu]:-${cores[0]}}" "$thread" >/dev/null
    } &
done

tools=/cache/bench-tools/usr
PATH=$PATH:$tools/bin LD_LIBRARY_PATH=$tools/lib/x86_64-linux-gnu ci/bench/peer 10.0.0.1 </dev/null &

# shellcheck shell=bash disable=SC2034,SC2054,SC2154 # boot-host shares its variables with this file; the commas are QEMU's
# Hosts that are reached by ssh. A pair shares a disk, and its first host runs the job and starts the second.
# A cluster has two nodes, and runs its job outside the emulator.

start_host() { "$0" "$1" "$deadline" "$cpu_flags" </dev/null >"$share/logs/job-$1.log" & }

if [[ $host = pair || $host = cluster ]]; then
    rm -f "$share"/ssh-key*
    ssh-keygen -q -t ed25519 -N '' -f "$share/ssh-key"
    cp ci/lab/join-hosts "$share"
fi
memory=2G disk=file=/tmp/shared.img,file.locking=off serial=shared
case $host in
cluster)
    ci/lab/make-pod-image "$share"
    start_host node2 && start_host node3
    exec timeout "$deadline" ci/lab/run-cluster
    ;;
pair)
    number=1
    truncate -s 4M /tmp/shared.img
    socat -t 120 TCP-LISTEN:8,fork,reuseaddr EXEC:cat </dev/null 2>/dev/null &
    start_host second
    ;;
second) number=2 ;;
node?) number=${host#node} memory=4G disk=file=/cache/fleet.img,readonly=on serial=fleet ;;
esac
cmdline+=" lab_number=$number"
add_nic igb "igb$number" 3 "mac=52:54:00:00:0$number:01"
add_nic virtio-net-pci "control$number" 2 "mac=52:54:00:00:0$number:02,$by_ports"
devices+=(-drive "if=none,id=more,format=raw,$disk" -device "virtio-blk-pci,drive=more,serial=$serial,addr=1c,$by_ports")

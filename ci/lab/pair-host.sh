# shellcheck shell=bash disable=SC2034,SC2054,SC2154 # boot-host shares its variables with this file; the commas are QEMU's
# Two hosts that reach each other by ssh, and share a disk. The first runs the job, and starts the second.

memory=2G
number=2
if [ "$host" = pair ]; then
    number=1
    truncate -s 4M /tmp/shared.img
    rm -f "$share"/ssh-key*
    ssh-keygen -q -t ed25519 -N '' -f "$share/ssh-key"
    socat -t 120 TCP-LISTEN:8,fork,reuseaddr EXEC:cat </dev/null 2>/dev/null &
    "$0" second "${@:2}" </dev/null >"$share/logs/job-second.log" &
fi
cp ci/lab/join-pair "$share/join-pair.$number"
cmdline+=" lab_pair=$number"
add_nic igb "igb$number" 3 "mac=52:54:00:00:0$number:01"
add_nic virtio-net-pci "control$number" 2 "mac=52:54:00:00:0$number:02,$by_ports"
devices+=(-drive if=none,id=shared,file=/tmp/shared.img,format=raw,file.locking=off -device "virtio-blk-pci,drive=shared,addr=1c,$by_ports")

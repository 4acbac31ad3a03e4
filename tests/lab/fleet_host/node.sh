# shellcheck shell=bash
# What a node needs, for the fleet host and for the nodes of the cluster.
unset RINGFENCE_HOST_CONFIG CLOUD_HYPERVISOR

# As the package does.
install_ringfence() {
    mkdir -p /usr/lib/ringfence /run/ringfence /etc/ringfence
    cp /lab/bin/ringfence /usr/bin
    ln -sf ../../bin/ringfence /usr/lib/ringfence/cloud-hypervisor
}

# install_kata TIMEOUTS: with what the emulation needs, which is a small guest from an initramfs, and patience.
install_kata() {
    modprobe tun
    mkdir -p /opt/kata /var/lib/containerd /dev/shm /etc/containerd /etc/ringfence/kata/config.d
    mount --bind /lab/external/kata /opt/kata
    mount -t tmpfs images /var/lib/containerd
    cat >/etc/ringfence/kata/config.d/90-lab.toml <<END
[hypervisor.clh]
image = ""
initrd = "/opt/kata/share/kata-containers/kata-containers-initrd.img"
default_memory = 768
default_maxvcpus = 1
virtio_fs_daemon = "/usr/libexec/virtiofsd"
valid_virtio_fs_daemon_paths = ["/usr/libexec/virtiofsd"]
virtio_fs_extra_args = ["--thread-pool-size=1", "--announce-submounts"]
kernel_params = "cgroup_no_v1=all systemd.unified_cgroup_hierarchy=1 tsc=reliable cryptomgr.notests agent.hotplug_timeout=60"
[agent.kata]
${1:-dial_timeout_ms = 1000
reconnect_timeout_ms = 150000}
END
    cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/busybox:1.37"
disable_apparmor = true
cni.bin_dir = "/usr/lib/cni"
END
}

# The program outlasts this shell, and its output is added to a log.
start() {
    setsid "$@" </dev/null &>>"/lab/logs/$(basename "$1")-$(uname -n).log" &
}

start_containerd() {
    start containerd
    until ctr version &>/dev/null; do sleep 0.5; done
}

import_image() { ctr -n k8s.io images import /lab/pod-image.tar; }

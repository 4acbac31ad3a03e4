# shellcheck shell=bash
# A node of the cluster, as it is before anybody has prepared it for ringfence. It has one VF.
programs=/lab/external/kubernetes

start_kubelet() { start $programs/kubelet --config /etc/kubelet.json --kubeconfig /lab/kubeconfig --node-ip "10.0.0.10$(uname -n | tail -c 2)"; }

make_virtual_function() {
    local igb=/sys/bus/pci/devices/0000:00:03.0
    echo 8086 10ca >/sys/bus/pci/drivers/vfio-pci/remove_id
    modprobe igbvf
    ip link set "$(ls $igb/net)" up
    echo 1 >$igb/sriov_numvfs
}

# join_cluster NUMBER
join_cluster() {
    mkdir -p /var/lib/kubelet /etc/cni/net.d
    mount -t tmpfs pods /var/lib/kubelet
    ip route add default via 10.0.0.1
    ln -s $programs/{multus,sriov} /usr/lib/cni
    cat >/etc/cni/net.d/00-multus.conf <<END
{"cniVersion": "0.4.0", "name": "multus", "type": "multus", "kubeconfig": "/lab/kubeconfig", "binDir": "/usr/lib/cni",
 "delegates": [{"cniVersion": "0.4.0", "name": "pods", "type": "bridge", "isDefaultGateway": true,
                "ipam": {"type": "host-local", "subnet": "10.244.$1.0/24"}}]}
END
    cat >/etc/kubelet.json <<END
{"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "cgroupDriver": "cgroupfs",
 "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}}, "authorization": {"mode": "AlwaysAllow"},
 "makeIPTablesUtilChains": false, "resolvConf": "", "localStorageCapacityIsolation": false, "runtimeRequestTimeout": "5m"}
END
    echo '{"resourceList": [{"resourceName": "sriov_netdevice", "selectors": {"devices": ["10ca"]}}]}' >/etc/sriovdp.json
    start_kubelet
    until [ -d /var/lib/kubelet/plugins_registry ]; do sleep 0.5; done
    start $programs/sriovdp -config-file /etc/sriovdp.json -logtostderr
}

<domain type="kvm">
  <name>t1</name>
  <memory unit="MiB">512</memory>
  <vcpu>1</vcpu>
  <os>
    <type>hvm</type>
    <kernel>/srv/t1/vmlinux</kernel>
    <initrd>/srv/t1/initrd</initrd>
    <cmdline>console=ttyS0</cmdline>
  </os>
  <devices>
    <emulator>/usr/lib/ringfence/cloud-hypervisor</emulator>
    <serial type="unix">
      <source mode="bind" path="/run/t1.console"/>
    </serial>
    <hostdev mode="subsystem" type="pci" managed="no">
      <source>
        <address domain="0" bus="0x03" slot="0x00" function="0"/>
      </source>
    </hostdev>
  </devices>
</domain>

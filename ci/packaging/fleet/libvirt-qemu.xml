<domain type="kvm" xmlns:qemu="http://libvirt.org/schemas/domain/qemu/1.0">
  <name>t1</name>
  <memory unit="MiB">512</memory>
  <!-- ringfence has to map the guest's RAM. -->
  <memoryBacking>
    <source type="memfd"/>
    <access mode="shared"/>
  </memoryBacking>
  <vcpu>1</vcpu>
  <cpu mode="host-passthrough"/>
  <os>
    <type machine="q35">hvm</type>
    <kernel>/srv/t1/vmlinux</kernel>
    <initrd>/srv/t1/initrd</initrd>
    <cmdline>console=ttyS0</cmdline>
  </os>
  <features>
    <acpi/>
  </features>
  <!-- The sockets are for the user who runs `ringfence serve`, who is root here. -->
  <seclabel type="static" model="dac" relabel="no">
    <label>+0:+0</label>
  </seclabel>
  <devices>
    <emulator>/usr/bin/qemu-system-x86_64</emulator>
    <serial type="unix">
      <source mode="bind" path="/run/t1.console"/>
    </serial>
    <controller type="usb" model="none"/>
    <!-- QEMU's balloon would replace pages that the device has mapped. `ringfence serve` has its own. -->
    <memballoon model="none"/>
  </devices>
  <!-- The IOMMU and the device, in the slots that `ringfence serve` prints. QEMU takes those in hexadecimal. -->
  <qemu:commandline>
    <qemu:arg value="-device"/>
    <qemu:arg value='{"driver":"vfio-user-pci","bus":"pcie.0","addr":"0xf","socket":{"type":"unix","path":"/run/ringfence/t1.d/slot15.sock"}}'/>
    <qemu:arg value="-device"/>
    <qemu:arg value='{"driver":"vfio-user-pci","bus":"pcie.0","addr":"0x10","socket":{"type":"unix","path":"/run/ringfence/t1.d/slot16.sock"}}'/>
  </qemu:commandline>
</domain>

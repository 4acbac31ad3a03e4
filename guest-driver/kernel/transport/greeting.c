// SPDX-License-Identifier: GPL-2.0
/* Telling a ringfence device from other virtio-iommus, and agreeing with it on a policy. */
#include <linux/virtio_config.h>

#include "../../core/catalog.h"
#include "transport.h"

static struct ringfence_config config_of(struct virtio_device *vdev)
{
	struct ringfence_config config = {};

	/* Not virtio_has_feature(), because another driver may have the device. */
	if (rf_offered_features(vdev) & BIT_ULL(RINGFENCE_F_EXTENSION))
		virtio_cread_bytes(vdev, RINGFENCE_CONFIG_OFFSET, &config, sizeof(config));
	return config;
}

unsigned int rf_lanes_of(struct virtio_device *vdev)
{
	struct ringfence_config config = config_of(vdev);

	if (le32_to_cpu(config.magic) != RINGFENCE_MAGIC)
		return 0;
	if (le16_to_cpu(config.version) < RINGFENCE_VERSION) {
		dev_err(&vdev->dev,
			"the host has version %u of the protocol, and this needs %u; upgrade the host's ringfence\n",
			le16_to_cpu(config.version), RINGFENCE_VERSION);
		return 0;
	}
	return min_t(unsigned int, le16_to_cpu(config.lanes), nr_cpu_ids);
}

/* A kernel without Linux's own driver ignores the table. */
bool rf_has_viot(struct virtio_device *vdev)
{
	return IS_ENABLED(CONFIG_ACPI_VIOT) && IS_ENABLED(CONFIG_VIRTIO_IOMMU) &&
	       le32_to_cpu(config_of(vdev).flags) & RINGFENCE_CONFIG_F_VIOT;
}

int rf_greet(struct rf_transport *transport, struct rf_settings *settings)
{
	struct ringfence_hello hello = {
		.type = cpu_to_le32(RINGFENCE_T_HELLO),
		.version = cpu_to_le32(RINGFENCE_VERSION),
		.policies = cpu_to_le32(rf_policy_mask()),
		.flags = cpu_to_le32(RINGFENCE_HELLO_F_SWITCH |
				     (IS_ENABLED(CONFIG_PM_SLEEP) ? RINGFENCE_HELLO_F_PARK : 0)),
		.release = RINGFENCE_RELEASE,
	};
	struct ringfence_policy policy;
	int error = rf_transport_start(transport);

	if (error)
		return error;
	error = rf_request(transport, &hello, sizeof(hello), &policy, sizeof(policy)) ?:
		rf_settings_read(settings, &policy);
	if (error)
		dev_err(&transport->vdev->dev,
			"cannot run the host's policy, so DMA stays blocked; update ringfence.ko\n");
	error = error ?: rf_counters_share(transport);
	if (error)
		rf_transport_stop(transport);
	return error;
}

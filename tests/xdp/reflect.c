// SPDX-License-Identifier: GPL-2.0
/*
 * An XDP program for the lab's guests. It sends a datagram from the peer's echo port back there
 * once, with its first byte turned from '0' into '1', and passes all else.
 */
enum { XDP_PASS = 2, XDP_TX };

struct xdp_md {
	unsigned int data, data_end;
};

struct frame {
	unsigned short to_mac[3], from_mac[3], type;
	unsigned char ahead[9], protocol, checksum[2];
	unsigned short from_ip[2], to_ip[2], from_port, to_port, length, udp_checksum;
	unsigned char first, second;
};

#define ON_THE_WIRE(value) ((value) % 256 << 8 | (value) >> 8)
#define SWAP(a, b) do { unsigned short swapped = (a); (a) = (b); (b) = swapped; } while (0)

__attribute__((section("xdp"))) int reflect(struct xdp_md *packet)
{
	volatile struct frame *frame = (void *)(long)packet->data;

	if ((void *)(frame + 1) > (void *)(long)packet->data_end || frame->type != ON_THE_WIRE(0x800) ||
	    frame->protocol != 17 || frame->from_port != ON_THE_WIRE(7) || frame->first != '0')
		return XDP_PASS;
	SWAP(frame->to_mac[0], frame->from_mac[0]);
	SWAP(frame->to_mac[1], frame->from_mac[1]);
	SWAP(frame->to_mac[2], frame->from_mac[2]);
	SWAP(frame->to_ip[0], frame->from_ip[0]);
	SWAP(frame->to_ip[1], frame->from_ip[1]);
	SWAP(frame->to_port, frame->from_port);
	frame->udp_checksum = 0;
	frame->first = '1';
	return XDP_TX;
}

__attribute__((section("license"))) char licence_name[] = "GPL";

// SPDX-License-Identifier: GPL-2.0
#include "txn.h"
#include "page_state.h"

struct rf_lane *rf_txn_take_lane(struct rf_txn *txn, unsigned int index)
{
	struct rf_lane *lane = txn->domain->link->lanes[index];

	rf_lock_until_later(&lane->lock, txn->irq_flags);
	txn->lane = lane;
	return lane;
}

bool rf_txn_reserve(struct rf_txn *txn)
{
	if (rf_txn_lane(txn)->count == RINGFENCE_BATCH_MAX)
		rf_txn_commit(txn);
	return !txn->error;
}

void rf_txn_add(struct rf_txn *txn, u8 type, u64 io_page, const struct rf_span *span,
		atomic_t *waiting)
{
	struct rf_lane *lane = txn->lane;

	lockdep_assert_held(&lane->lock);
	lane->waiting[lane->count] = waiting;
	lane->request.ops[lane->count++] = (struct ringfence_op) {
		.type = type,
		.access = span->access,
		.pages = cpu_to_le32(span->pages),
		.address = cpu_to_le64(io_page << PAGE_SHIFT),
		.phys = cpu_to_le64(span->pfn << PAGE_SHIFT),
	};
	txn->asked_host = true;
}

bool rf_txn_map_at(struct rf_txn *txn, u64 io_page, const struct rf_span *span)
{
	if (!io_page) {
		rf_note_lack(txn->domain, RF_LACKS_ADDRESSES);
		txn->error = -ENOMEM;
		return false;
	}
	rf_count(txn->domain->link, pages_mapped, span->pages);
	rf_txn_add(txn, RINGFENCE_OP_MAP, io_page, span, NULL);
	return true;
}

bool rf_txn_awaits(const struct rf_txn *txn, const atomic_t *state)
{
	for (unsigned int i = 0; txn->lane && i < txn->lane->count; i++)
		if (txn->lane->waiting[i] == state)
			return true;
	return false;
}

void rf_txn_settle(struct rf_txn *txn, unsigned int done)
{
	struct rf_lane *lane = txn->lane;

	for (unsigned int i = 0; i < lane->count; i++)
		if (lane->waiting[i])
			rf_page_mapped(lane->waiting[i], i < done);
	lane->count = 0;
}

static void submit(struct rf_txn *txn)
{
	struct rf_lane *lane = txn->lane;

	lane->request.head = (struct ringfence_batch) {
		.type = cpu_to_le32(RINGFENCE_T_BATCH),
		.domain = cpu_to_le32(txn->domain->id),
		.count = cpu_to_le32(lane->count),
	};
	/* What stands if the host writes no reply. */
	lane->reply.body.done = 0;
	lane->reply.tail.status = VIRTIO_IOMMU_S_IOERR;
	rf_host_submit(lane);
	rf_count(txn->domain->link, exits, 1);
}

void rf_txn_nudge(struct rf_txn *txn)
{
	unsigned int count = txn->lane->count;

	txn->lane->count = 0;
	submit(txn);
	txn->lane->count = count;
}

unsigned int rf_txn_commit(struct rf_txn *txn)
{
	struct rf_lane *lane = txn->lane;
	unsigned int done;

	if (!lane || !lane->count)
		return 0;
	submit(txn);
	done = le32_to_cpu(lane->reply.body.done);
	if (done < lane->count && !txn->error) {
		txn->error = lane->reply.tail.status == VIRTIO_IOMMU_S_NOMEM ? -ENOMEM : -EIO;
		rf_note_lack(txn->domain, RF_LACKS_CONSENT);
	}
	rf_txn_settle(txn, done);
	return done;
}

bool rf_txn_send(struct rf_txn *txn, u8 type, u64 io_page, const struct rf_span *span)
{
	rf_txn_lane(txn);
	rf_txn_commit(txn);
	rf_txn_add(txn, type, io_page, span, NULL);
	return rf_txn_commit(txn);
}

// SPDX-License-Identifier: GPL-2.0
/*
 * Gives a bulk TCP sender the pages of core/stores/sockets.h. Linux calls sk_page_frag_refill()
 * under the socket's lock before each copy of a sender's bytes, and ftrace lets us go first.
 */
#include "dma.h"

#ifdef RF_HAS_SOCKET_HOOK
#include <linux/ftrace.h>
#include <linux/ipv6.h>
#include <net/dst.h>
#include <net/sock.h>
#include <uapi/linux/xfrm.h>

#include "../../core/stores/sockets.h"

/* A socket that has this much to send is worth pages of its own. */
#define BULK_BYTES SZ_16K
/* sk_page_frag_refill() replaces a page that has less room. */
#define LEAST_ROOM 32

/* Whether tc or netfilter sees the interface's packets last, and could send them elsewhere. */
static bool has_egress_programs(const struct net_device *netdev)
{
#ifdef CONFIG_NETFILTER_EGRESS
	if (rcu_access_pointer(netdev->nf_hooks_egress))
		return true;
#endif
#if defined(CONFIG_NET_XGRESS)
	return rcu_access_pointer(netdev->tcx_egress);
#elif defined(CONFIG_NET_CLS_ACT)
	return rcu_access_pointer(netdev->miniq_egress);
#else
	return false;
#endif
}

/* Whether a packet's mark can choose its route, or its IPsec policy. */
static bool routes_by_mark(const struct net *net)
{
	bool does = false;

#ifdef CONFIG_IP_MULTIPLE_TABLES
	does |= net->ipv4.fib_has_custom_rules;
#endif
#ifdef CONFIG_IPV6_MULTIPLE_TABLES
	does |= net->ipv6.fib6_has_custom_rules;
#endif
#ifdef CONFIG_XFRM
	does |= !!net->xfrm.policy_count[XFRM_POLICY_OUT];
#endif
	return does;
}

/* Whether a firewall could give a connection another route, of which its socket would not know. */
static bool can_reroute(const struct net *net)
{
#ifdef CONFIG_NETFILTER
	return routes_by_mark(net) && (rcu_access_pointer(net->nf.hooks_ipv4[NF_INET_LOCAL_OUT]) ||
				       rcu_access_pointer(net->nf.hooks_ipv6[NF_INET_LOCAL_OUT]));
#else
	return false;
#endif
}

static bool is_current(struct sock *sk, struct dst_entry *route)
{
	u32 cookie = sk->sk_family == AF_INET6 ? inet6_sk(sk)->dst_cookie : 0;

	return !READ_ONCE(route->obsolete) || route->ops->check(route, cookie);
}

/* The store of the NIC through which the socket's next bytes will leave in the clear, or NULL. */
static __always_inline struct rf_sockets *store_for(struct sock *sk, struct dst_entry *route)
{
	struct net_device *netdev;
	struct device *dev;

	/* kTLS and sockmap replace the protocol's operations. MPTCP is an upper layer too. */
	if (!route || READ_ONCE(sk->sk_prot) != sk->sk_prot_creator || inet_csk(sk)->icsk_ulp_ops ||
	    dst_xfrm(route) || route->lwtstate)
		return NULL;
	netdev = READ_ONCE(route->dev);
	dev = netdev->dev.parent;
	/* A virtio NIC's interface is a grandchild of its PCI device. */
	if (dev && !rf_serves(dev))
		dev = dev->parent;
	if (!dev || !rf_serves(dev) || has_egress_programs(netdev) || can_reroute(dev_net(netdev)) ||
	    !is_current(sk, route))
		return NULL;
	return smp_load_acquire(&rf_group_of(dev)->domain.sockets);
}

/* Any other socket has its own reason for not using its task's page. */
static bool is_a_process_tcp(const struct sock *sk)
{
	return sk->sk_type == SOCK_STREAM && sk->sk_protocol == IPPROTO_TCP && !sk->sk_kern_sock &&
	       sk->sk_allocation == GFP_KERNEL;
}

static void replace(struct page_frag *frag, struct page *page, unsigned int size)
{
	if (frag->page)
		put_page(frag->page);
	*frag = (struct page_frag) { .page = page, .size = size };
}

/* Whether the socket has a page of a store now, into which its next bytes may go. */
static bool provide(struct sock *sk, struct page_frag *frag)
{
	struct dst_entry *route = __sk_dst_get(sk);
	struct rf_sockets *sockets = store_for(sk, route);
	struct rf_socket_page *held = NULL;
	u32 ticket = 0;
	u64 pfn;

	if (!sockets)
		return false;
	if (frag->page)
		held = rf_socket_page_at(sockets, page_to_phys(frag->page));
	if (held)
		ticket = rf_socket_ticket(held, page_to_pfn(frag->page), route);
	if (ticket && frag->offset + LEAST_ROOM <= frag->size &&
	    (!READ_ONCE(held->is_mapped) || rf_sockets_is_proven(sockets, ticket)))
		return true;
	pfn = rf_sockets_lend(sockets, ticket, route);
	if (pfn)
		replace(frag, pfn_to_page(pfn), RF_SOCKET_PAGE_SIZE);
	return pfn;
}

static noinline void take_page_away(struct sock *sk, struct page_frag *frag)
{
	if (frag->page && page_private(frag->page) == RF_SOCKET_PAGE_MARK)
		replace(frag, NULL, 0);
	if (!is_a_process_tcp(sk))
		return;
	sk->sk_use_task_frag = true;
	/* This one copy still goes to the socket's own page, which it then keeps. So that is a small one. */
	if (!frag->page)
		replace(frag, alloc_page(GFP_NOWAIT | __GFP_NOMEMALLOC | __GFP_NOWARN), PAGE_SIZE);
}

/* A task's page is shared by all its sockets, so a socket has to turn to its own first. */
static noinline void consider(struct sock *sk)
{
	struct rf_sockets *sockets;

	if (!is_a_process_tcp(sk))
		return;
	rcu_read_lock();
	sockets = store_for(sk, __sk_dst_get(sk));
	if (sockets && rf_sockets_have_room(sockets))
		sk->sk_use_task_frag = false;
	rcu_read_unlock();
}

static void before_refill(unsigned long address, unsigned long caller, struct ftrace_ops *hook,
			  struct ftrace_regs *registers)
{
	struct page_frag *frag = (void *)ftrace_regs_get_argument(registers, 1);
	struct sock *sk = (void *)ftrace_regs_get_argument(registers, 0);

	if (frag != &sk->sk_frag) {
		if (READ_ONCE(sk->sk_wmem_queued) >= BULK_BYTES)
			consider(sk);
		return;
	}
	rcu_read_lock();
	if (!is_a_process_tcp(sk) || !provide(sk, frag))
		take_page_away(sk, frag);
	rcu_read_unlock();
}

static struct ftrace_ops hook;
static DEFINE_MUTEX(hook_lock);
static unsigned int watchers;

bool rf_watch_sockets(void)
{
	/* ftrace takes no constant. */
	char function[] = "sk_page_frag_refill";

	guard(mutex)(&hook_lock);
	if (!watchers) {
		/*
		 * All anew, because ftrace keeps pointers to a filter that it has freed. Without the
		 * flag, a sysctl could turn the hook off while sockets still have mapped pages.
		 */
		hook = (struct ftrace_ops) { .func = before_refill, .flags = FTRACE_OPS_FL_PERMANENT };
		if (ftrace_set_filter(&hook, function, strlen(function), true) ||
		    register_ftrace_function(&hook)) {
			ftrace_free_filter(&hook);
			return false;
		}
	}
	watchers++;
	return true;
}

void rf_unwatch_sockets(void)
{
	guard(mutex)(&hook_lock);
	if (--watchers)
		return;
	unregister_ftrace_function(&hook);
	ftrace_free_filter(&hook);
}
#else
bool rf_watch_sockets(void)
{
	return false;
}

void rf_unwatch_sockets(void)
{
}
#endif

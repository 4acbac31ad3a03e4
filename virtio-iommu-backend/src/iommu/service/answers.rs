//! The answer to each request.

use ringfence_policies::{Copies, Exposure, Guest, PAGE_SIZE, Policy, Way};
use zerocopy::IntoBytes;

use super::enforcement::OUTDATED;
use super::{Enforcement, Service, batch};
use crate::iommu::domains::traps;
use crate::iommu::events::Event;
use crate::iommu::groups::Holdings;
use crate::iommu::host_side::HostSide;
use crate::iommu::request::{self, Request, has};
use crate::iommu::switch::Switches;
use crate::iommu::{Refusal, wire};
use crate::{guest_warn, ram};

/// The oldest version of the protocol that the host speaks.
const OLDEST_VERSION: u32 = 2;

/// Fills `reply` with at most `room` bytes. It stays empty if the request gets no answer.
pub fn serve(service: &mut Service, request: &[u8], room: usize, reply: &mut Vec<u8>) {
    reply.clear();
    service.enforcement.domains.host.ledger.counters.requests += 1;
    let size = request
        .first()
        .and_then(|&kind| request::reply_size(kind, service.enforcement.session.features));
    let (Some(size), Some(room)) = (size, room.checked_sub(wire::TAIL_SIZE)) else {
        service
            .enforcement
            .domains
            .host
            .ledger
            .count_refusal(&Refusal::Invalid("a request is unknown, or has no room for a status"));
        return;
    };
    let unmaps = service.enforcement.domains.host.ledger.counters.unmaps;
    let result = match room < size {
        true => Err(Refusal::Invalid("a request has too little room for its reply")),
        false => Request::decode(request, service.enforcement.session.features)
            .and_then(|it| execute(service, it, reply)),
    };
    let counters = &mut service.enforcement.domains.host.ledger.counters;
    counters.count_flush(counters.unmaps - unmaps);
    let status = match result {
        Ok(()) => wire::S_OK,
        // The frontend asks about every PCI device, so this is an answer and no mistake.
        Err(Refusal::NoEndpoint(_)) if request[0] == wire::T_PROBE => wire::S_NOENT,
        // The switch has timed out, which the guest could not know.
        Err(Refusal::NoSwitch) => wire::S_NOENT,
        Err(refusal) => service.enforcement.domains.host.ledger.count_refusal(&refusal),
    };
    service.step(Switches::refuse_if_halted);
    // These requests change only figures, and have to be quick.
    let is_routine = matches!(
        request[0],
        wire::T_BATCH
            | wire::T_MAP
            | wire::T_UNMAP
            | wire::T_PROBE
            | wire::T_SLEEP
            | wire::T_MEMORY
    );
    if !is_routine {
        service.publish();
    }
    if reply.len() != size.min(room) {
        reply.resize(size.min(room), 0);
    }
    reply.extend([status, 0, 0, 0]);
}

#[inline(always)]
fn execute(service: &mut Service, request: Request, reply: &mut Vec<u8>) -> Result<(), Refusal> {
    let enforcement = &mut service.enforcement;
    let Enforcement { domains, session, policy, .. } = enforcement;
    if let Request::Map { domain, .. }
    | Request::Unmap { domain, .. }
    | Request::Batch { domain, .. } = request
        && let Ok((mut domain, queued)) = domains.open(domain)
    {
        queued.catch_up(&mut domain, None);
    }
    match request {
        Request::Attach { domain, endpoint, bypass } => {
            // Linux warns if an attach fails, and `ringfence.ko` may be about to take over.
            if domains.rules.barred.is_none() {
                enforcement.policy_in_force()?;
            }
            enforcement
                .domains
                .attach(domain, endpoint, bypass)
                .inspect(|()| enforcement.follow_bypass())
        }
        Request::Detach { domain, endpoint } => {
            domains.detach(domain, endpoint).inspect(|()| enforcement.follow_bypass())
        }
        Request::Map { domain, mapping } => {
            let result = domains.open(domain).and_then(|(mut domain, _)| domain.map(mapping));
            // Linux's driver makes a passthrough domain by mapping every address to itself.
            session.wants_passthrough = matches!(result, Err(Refusal::Range { .. }))
                && session.has_stock_driver()
                && mapping.first == mapping.phys
                && !policy.maps_all_ram();
            result
        }
        Request::Unmap { domain, first, last } => {
            let (mut domain, queued) = domains.open(domain)?;
            queued.unmap(&mut domain, std::iter::once(Ok((first, last)))).1
        }
        Request::Batch { domain, ops } => {
            let mut done = 0;
            let result = batch::apply(enforcement, domain, ops, &mut done);
            reply.extend(done.to_le_bytes());
            result
        }
        Request::Probe { endpoint } => {
            let properties =
                traps::probe(domains, endpoint, has(session.features, wire::F_EXTENSION));
            // A frontend that does not go to sleep after all asks about its groups again.
            enforcement.has_gone_to_sleep = false;
            properties.map(|properties| reply.extend(properties))
        }
        Request::Hello(hello) => greet(enforcement, hello)
            .map(|policy| reply.extend(describe(service, &policy).as_bytes())),
        Request::Switch(request) => {
            let policy = service.step(|switches, it| switches.follow(it, request))?;
            policy.iter().for_each(|policy| reply.extend(describe(service, policy).as_bytes()));
            Ok(())
        }
        Request::Sleep { domain, from_address } => {
            list_for_sleep(enforcement, domain, from_address, reply);
            Ok(())
        }
        Request::Memory { word, given_up } => {
            domains.host.ledger.counters.reports += 1;
            session.memory = Some(word);
            let may_free = service.why_memory_stays().is_none();
            let wish =
                service.balloon.answer(&mut service.enforcement.domains, &given_up, may_free)?;
            reply.extend(wish.as_bytes());
            Ok(())
        }
        Request::Holdings(holdings) => take_holdings(&mut domains.host, holdings),
        Request::Driver { endpoint, driver } => {
            domains.host.ledger.counters.reports += 1;
            let (group, member) = domains.host.groups.find(endpoint)?;
            domains.host.groups[group].members[member].driver = driver;
            Ok(())
        }
        Request::Counters { cpu, phys, size } => {
            session.counters.add(cpu, phys, size, &domains.host.ram)
        }
    }
}

/// Returns the policy that the frontend is to run.
fn greet(enforcement: &mut Enforcement, hello: wire::Hello) -> Result<Policy, Refusal> {
    let (wire::Hello { version, policies, flags, .. }, session) = (hello, &mut enforcement.session);
    if session.guest != Guest::NoDriver {
        return Err(Refusal::Invalid("a second HELLO needs a reset first"));
    }
    enforcement.is_outdated = version < OLDEST_VERSION;
    if enforcement.is_outdated {
        return Err(Refusal::Unsupported(OUTDATED));
    }
    session.can_switch = flags & wire::HELLO_F_SWITCH != 0;
    session.can_park = flags & wire::HELLO_F_PARK != 0;
    let release = request::text(&hello.release);
    session.release = Some(if release.is_empty() { "unknown".into() } else { release });
    session.ram_end = ram::end(&enforcement.domains.host.ram);
    enforcement.meet(Guest::Frontend { policies, knows_drivers: version >= 3 });
    enforcement.policy_in_force()
}

fn describe(service: &Service, policy: &Policy) -> wire::Policy {
    let (resources, ram_end) =
        (service.enforcement.resources(), service.enforcement.session.ram_end);
    let (settings, empties) = (&policy.settings, service.switches.way() == Some(Way::Restart));
    let flag = |is_set, flag| if is_set { flag } else { 0 };
    wire::Policy {
        generation: service.switches.offered(),
        id: policy.definition.wire_id,
        allocator: settings.allocator as u8,
        deferred: policy.defers_unmaps().into(),
        flush_batch: settings.batch.min(wire::BATCH_MAX as u32),
        long_flush_batch: settings.batch,
        flush_delay_us: settings.delay.as_micros() as u32,
        granule_order: (settings.granule / PAGE_SIZE).ilog2() as u8,
        cache_granules: policy.cache_granules(&resources),
        idle_ms: settings.idle.as_millis() as u32,
        ram_end,
        ram_limit: ram_limit(ram_end, service.hotplug_bytes),
        flags: flag(empties, wire::POLICY_F_EMPTY)
            | flag(settings.copy == Copies::All, wire::POLICY_F_COPY_ALL),
        most_granules: policy.most_granules(&resources),
        ..Default::default()
    }
}

/// VMMs add RAM above 4 GiB, and align it. A GiB more covers that.
fn ram_limit(ram_end: u64, hotplug_bytes: u64) -> u64 {
    match hotplug_bytes {
        0 => ram_end,
        bytes => (ram_end.max(4 << 30) + (1 << 30)).saturating_add(bytes),
    }
}

/// The mappings of all RAM are left out, because the guest has to ask for those with MAP_RAM again.
fn list_for_sleep(
    enforcement: &mut Enforcement,
    domain: u32,
    from_address: u64,
    reply: &mut Vec<u8>,
) {
    enforcement.has_gone_to_sleep = enforcement.session.has_frontend();
    let all = enforcement.domains.mappings_in(domain);
    let later = all.into_iter().flat_map(|all| all.starting_at(from_address));
    let listed = later.filter(|mapping| !mapping.is_wholesale).take(wire::SLEEP_OPS);
    let ops: Vec<_> = listed.map(request::map_op).collect();
    let mappings = all.map_or(0, |all| all.len() as u32);
    reply.extend(wire::SleepReply { count: ops.len() as u32, mappings }.as_bytes());
    reply.extend(ops.as_bytes());
}

fn take_holdings(host: &mut HostSide, holdings: wire::Holdings) -> Result<(), Refusal> {
    let wire::Holdings { endpoint, lasting, flags, wider, dropped: buffers, .. } = holdings;
    host.ledger.counters.reports += 1;
    let (group, member) = host.groups.find(endpoint)?;
    let (group, ledger) = (&mut host.groups[group], &mut host.ledger);
    group.holdings = Holdings {
        lasting: Exposure::from_bits_truncate(lasting),
        wider,
        lacks_socket_pages: flags & wire::HOLDINGS_F_NO_SOCKET_PAGES != 0,
    };
    if buffers > 0 {
        let device = group.members[member].endpoint.name.clone();
        guest_warn!("the driver of {device} left {buffers} buffers mapped; they are dropped");
        ledger.counters.leaked_buffers = ledger.counters.leaked_buffers.saturating_add(buffers);
        ledger.events.push(Event::Leak { device, buffers });
    }
    Ok(())
}

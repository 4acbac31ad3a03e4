//! The answer to each request.

use ringfence_policies::{Copies, Exposure, Guest, InForce, PAGE_SIZE, Policy, Way};
use zerocopy::IntoBytes;

use super::Service;
use crate::iommu::events::Event;
use crate::iommu::groups::Holdings;
use crate::iommu::request::{self, Request, has};
use crate::iommu::{Refusal, wire};
use crate::{guest_warn, ram};

impl Service {
    /// Fills `reply` with at most `room` bytes. It stays empty if the request gets no answer.
    pub fn serve(&mut self, request: &[u8], room: usize, reply: &mut Vec<u8>) {
        reply.clear();
        self.domains.ledger.counters.requests += 1;
        let size = request.first().and_then(|&kind| request::reply_size(kind, self.features));
        let (Some(size), Some(room)) = (size, room.checked_sub(wire::TAIL_SIZE)) else {
            self.domains.ledger.count_refusal(&Refusal::Invalid(
                "a request is unknown, or has no room for a status",
            ));
            return;
        };
        let unmaps = self.domains.ledger.counters.unmaps;
        let result = match room < size {
            true => Err(Refusal::Invalid("a request has too little room for its reply")),
            false => Request::decode(request, self.features).and_then(|it| self.execute(it, reply)),
        };
        let counters = &mut self.domains.ledger.counters;
        counters.count_flush(counters.unmaps - unmaps);
        let status = match result {
            Ok(()) => wire::S_OK,
            // The frontend asks about every PCI device, so this is an answer and no mistake.
            Err(Refusal::NoEndpoint(_)) if request[0] == wire::T_PROBE => wire::S_NOENT,
            // The switch has timed out, which the guest could not know.
            Err(Refusal::NoSwitch) => wire::S_NOENT,
            Err(refusal) => self.domains.ledger.count_refusal(&refusal),
        };
        self.refuse_switch_if_halted();
        // These change only figures, and have to be quick.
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
            self.publish();
        }
        reply.resize(size.min(room), 0);
        reply.extend([status, 0, 0, 0]);
    }

    fn execute(&mut self, request: Request, reply: &mut Vec<u8>) -> Result<(), Refusal> {
        if let Request::Map { domain, .. }
        | Request::Unmap { domain, .. }
        | Request::Batch { domain, .. } = request
        {
            self.domains.count_exit(domain, None);
            self.domains.apply_queued(domain);
        }
        match request {
            Request::Attach { domain, endpoint, bypass } => {
                // Linux warns if an attach fails, and `ringfence.ko` may be about to take over.
                if self.domains.barred.is_none() {
                    self.policy_in_force()?;
                }
                self.domains.attach(domain, endpoint, bypass).inspect(|()| self.follow_bypass())
            }
            Request::Detach { domain, endpoint } => {
                self.domains.detach(domain, endpoint).inspect(|()| self.follow_bypass())
            }
            Request::Map { domain, mapping } => {
                let result = self.domains.map(domain, mapping);
                // Linux's driver makes a passthrough domain by mapping every address to itself.
                self.wants_passthrough = matches!(result, Err(Refusal::Range { .. }))
                    && matches!(self.guest, Guest::Stock(_))
                    && mapping.first == mapping.phys
                    && !self.policy.maps_all_ram();
                result
            }
            Request::Unmap { domain, first, last } => {
                self.domains.unmap(domain, std::iter::once(Ok((first, last)))).1
            }
            Request::Probe { endpoint } => {
                // A frontend that does not go to sleep after all asks about its groups again.
                self.has_gone_to_sleep = false;
                let extension = has(self.features, wire::F_EXTENSION);
                self.domains.probe(endpoint, extension).map(|properties| reply.extend(properties))
            }
            Request::Hello { .. } if self.guest != Guest::NoDriver => {
                Err(Refusal::Invalid("a second HELLO needs a reset first"))
            }
            Request::Hello { guest, follows } => {
                (self.follows, self.ram_end) = (follows, ram::end(self.domains.ram()));
                self.meet(guest);
                self.policy_in_force().map(|policy| reply.extend(self.describe(&policy).as_bytes()))
            }
            Request::Switch(request) => {
                let policy = self.step_switch(request)?;
                policy.iter().for_each(|policy| reply.extend(self.describe(policy).as_bytes()));
                Ok(())
            }
            Request::Sleep { domain, from_address } => {
                self.list_for_sleep(domain, from_address, reply);
                Ok(())
            }
            Request::Memory { word, given_up } => {
                self.take_memory(word, &given_up).map(|wish| reply.extend(wish.as_bytes()))
            }
            Request::Holdings(holdings) => self.take_holdings(holdings),
            Request::Driver { endpoint, driver } => {
                self.domains.ledger.counters.reports += 1;
                let (group, member) = self.domains.find(endpoint)?;
                self.domains.groups[group].members[member].driver = driver;
                Ok(())
            }
            Request::Batch { domain, ops } => {
                let mut done = 0;
                let result = self.apply(domain, ops, &mut done);
                reply.extend(wire::BatchReply { done }.as_bytes());
                result
            }
            Request::Counters { cpu, phys, size } => {
                self.counters.add(cpu, phys, size, self.domains.ram())
            }
        }
    }

    fn policy_in_force(&self) -> Result<Policy, Refusal> {
        let InForce { policy, reason, .. } = self.in_force();
        policy.ok_or(Refusal::Unsupported(reason.unwrap_or_default()))
    }

    fn describe(&self, policy: &Policy) -> wire::Policy {
        let (settings, empties) = (&policy.settings, self.switches.way() == Some(Way::Restart));
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        wire::Policy {
            generation: self.switches.offered(),
            id: policy.definition.wire_id,
            allocator: settings.allocator as u8,
            deferred: policy.defers_unmaps().into(),
            flush_batch: settings.batch,
            flush_delay_us: settings.delay.as_micros() as u32,
            granule_order: (settings.granule / PAGE_SIZE).ilog2() as u8,
            cache_granules: policy.cache_granules(&self.resources()),
            idle_ms: settings.idle.as_millis() as u32,
            ram_end: self.ram_end,
            ram_limit: self.ram_limit(),
            flags: flag(empties, wire::POLICY_F_EMPTY)
                | flag(settings.copy == Copies::All, wire::POLICY_F_COPY_ALL),
            most_granules: policy.most_granules(&self.resources()),
            ..Default::default()
        }
    }

    /// VMMs add RAM above 4 GiB, and align it. A GiB more covers that.
    fn ram_limit(&self) -> u64 {
        match self.hotplug_bytes {
            0 => self.ram_end,
            bytes => (self.ram_end.max(4 << 30) + (1 << 30)).saturating_add(bytes),
        }
    }

    /// All RAM is left out, because the guest has to ask for that as such again.
    fn list_for_sleep(&mut self, domain: u32, from_address: u64, reply: &mut Vec<u8>) {
        self.has_gone_to_sleep = matches!(self.guest, Guest::Frontend { .. });
        let all = self.domains.mappings_in(domain);
        let later = all.into_iter().flat_map(|all| all.starting_at(from_address));
        let listed = later.filter(|mapping| !mapping.is_wholesale).take(wire::SLEEP_OPS);
        let ops: Vec<_> = listed.map(request::map_op).collect();
        let mappings = all.map_or(0, |all| all.len() as u32);
        reply.extend(wire::SleepReply { count: ops.len() as u32, mappings }.as_bytes());
        reply.extend(ops.as_bytes());
    }

    fn take_holdings(&mut self, holdings: wire::Holdings) -> Result<(), Refusal> {
        let wire::Holdings { endpoint, lasting, flags, wider, dropped: buffers, .. } = holdings;
        self.domains.ledger.counters.reports += 1;
        let (group, member) = self.domains.find(endpoint)?;
        let (group, ledger) = (&mut self.domains.groups[group], &mut self.domains.ledger);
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

    fn apply(&mut self, domain: u32, ops: &[wire::Op], done: &mut u32) -> Result<(), Refusal> {
        let is_unmap = |op: &wire::Op| op.r#type == wire::OP_UNMAP;
        let (limit, mut mapped) = (self.domains.ledger.space_limit, 0);
        for run in ops.chunk_by(|left, right| is_unmap(left) && is_unmap(right)) {
            let op = &run[0];
            // With unmaps between them, a batch's maps could hold the lock for as long as they liked.
            if mapped > limit {
                return Err(Refusal::SpaceLimit(limit));
            }
            match op.r#type {
                wire::OP_UNMAP => {
                    let (unmapped, result) =
                        self.domains.unmap(domain, run.iter().map(request::op_range));
                    *done += unmapped as u32;
                    result?;
                    continue;
                }
                wire::OP_MAP => {
                    self.domains.map(domain, request::op_mapping(op)?)?;
                    mapped += u64::from(op.pages) * PAGE_SIZE;
                }
                wire::OP_MAP_RAM if self.policy_in_force()?.maps_all_ram() => {
                    let end = op.phys.saturating_add(u64::from(op.pages) * PAGE_SIZE);
                    let within = if op.pages > 0 {
                        op.phys..end.min(ram::end(self.domains.ram()))
                    } else {
                        0..self.ram_end
                    };
                    mapped += within.end.saturating_sub(within.start);
                    self.domains.map_ram(domain, within, op.address)?;
                }
                wire::OP_MAP_QUEUE => {
                    let phys = (op.pages > 0).then_some(op.phys);
                    self.domains.add_map_queue(domain, phys, op.access != 0)?;
                }
                wire::OP_GRANT_TABLE => {
                    self.domains.extend_grants(domain, op.phys, op.pages)?;
                    self.tune_lent_pages();
                }
                wire::OP_REVOKE => self.domains.revoke(domain, request::op_range(op)?)?,
                _ => {
                    return Err(Refusal::Unsupported(
                        "an operation is unknown or not this policy's",
                    ));
                }
            }
            *done += 1;
        }
        Ok(())
    }
}

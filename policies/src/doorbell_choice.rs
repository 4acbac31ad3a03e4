//! Which doorbells `maps=auto` traps. A trapped doorbell is an exit, and saves one for each buffer
//! that waited for it. Which count is the greater depends on the driver and on its load, and can
//! differ between transmit and receive.

use crate::Trapping;
use crate::nic::{Profile, Role};

/// So many doorbells are compared with their maps at a time.
const TRIAL: u64 = 256;
/// Maps that exit before doorbells get a trial. A change of traps makes KVM forget the guest's
/// page tables, so each trial that fails doubles this.
const LEAST_PATIENCE: u64 = 1 << 12;
const MOST_PATIENCE: u64 = 1 << 20;

struct Direction {
    is_trapped: bool,
    /// Both since the last verdict.
    doorbells: u64,
    maps: u64,
    patience: u64,
}

impl Direction {
    fn new(is_trapped: bool) -> Self {
        Self { is_trapped, doorbells: 0, maps: 0, patience: LEAST_PATIENCE }
    }

    fn judge(&mut self, more_maps: u64) {
        self.maps += more_maps;
        if self.is_trapped && self.doorbells >= TRIAL {
            // A doorbell's exit costs a quarter more than a request's, because KVM emulates it.
            self.is_trapped = 4 * self.maps >= 5 * self.doorbells;
            let patience = match self.is_trapped {
                true => self.patience.saturating_sub(self.maps - self.doorbells),
                false => 2 * self.patience,
            };
            self.patience = patience.clamp(LEAST_PATIENCE, MOST_PATIENCE);
        } else if !self.is_trapped && self.maps >= self.patience {
            self.is_trapped = true;
        } else {
            return;
        }
        (self.doorbells, self.maps) = (0, 0);
    }
}

pub struct DoorbellChoice {
    transmit: Direction,
    receive: Direction,
}

impl DoorbellChoice {
    /// It starts from the policy's own traps, less those that seldom pay on this NIC.
    pub fn new(trapping: Option<Trapping>, profile: &Profile) -> Self {
        let orders = |role| trapping.is_some_and(|it| it.orders(role));
        let receives = orders(Role::Receive) && !profile.recycles_receive_pages;
        let transmit = Direction::new(orders(Role::Transmit));
        Self { transmit, receive: Direction::new(receives) }
    }

    pub fn count_doorbell(&mut self, role: Role) {
        match role {
            Role::Transmit => self.transmit.doorbells += 1,
            _ => self.receive.doorbells += 1,
        }
    }

    /// Takes the buffers that have needed a map since the last call, whether or not they waited.
    pub fn judge(&mut self, transmit_maps: u64, receive_maps: u64) {
        self.transmit.judge(transmit_maps);
        self.receive.judge(receive_maps);
    }

    pub fn trapping(&self) -> Option<Trapping> {
        match (self.transmit.is_trapped, self.receive.is_trapped) {
            (true, true) => Some(Trapping::Doorbells),
            (true, false) => Some(Trapping::TransmitDoorbells),
            (false, true) => Some(Trapping::ReceiveDoorbells),
            (false, false) => None,
        }
    }
}

/// The exits and the changes of traps in so many rounds, each of one doorbell and its maps.
#[cfg(test)]
fn run(direction: &mut Direction, rounds: u64, maps: u64) -> (u64, u64) {
    (0..rounds).fold((0, 0), |(exits, changes), _| {
        let was_trapped = direction.is_trapped;
        direction.doorbells += u64::from(was_trapped);
        direction.judge(maps);
        let changed = u64::from(direction.is_trapped != was_trapped);
        (exits + if was_trapped { 1 } else { maps }, changes + changed)
    })
}

#[test]
fn either_start_comes_close_to_the_fewest_exits_with_few_changes() {
    const ROUNDS: u64 = 1_000_000;
    for (is_trapped, maps) in
        [false, true].into_iter().flat_map(|it| [0, 1, 2, 17].map(|n| (it, n)))
    {
        let (exits, changes) = run(&mut Direction::new(is_trapped), ROUNDS, maps);
        assert!(exits <= ROUNDS * maps.min(1) + ROUNDS / 100, "{is_trapped} {maps}: {exits}");
        assert!(changes <= if maps == 1 { 16 } else { 1 }, "{is_trapped} {maps}: {changes}");
    }
}

#[test]
fn failed_trials_are_forgotten_once_traps_pay() {
    let mut direction = Direction::new(true);
    run(&mut direction, 4 * MOST_PATIENCE, 1);
    assert_eq!(direction.patience, MOST_PATIENCE);
    run(&mut direction, MOST_PATIENCE, 8);
    assert!(direction.is_trapped && direction.patience == LEAST_PATIENCE);
}

//! A guest that goes back and forth between VFs, with one connection that carries checked data throughout.

use ringfence_lab::host::{self, IGB, IGB_VF};
use ringfence_lab::{Conversation, Launch, Nic};

pub fn move_back_and_forth(moves: u32) {
    let _igb = host::give_igb_to_the_host();
    let launch = Launch::by_default().vcpus(2).set("--memory", "size=256M");
    let mut guest = launch.with("--device", &format!("pf={IGB}")).boot("ringfence igbvf");
    guest.use_checked_memory(32);
    Nic::up(&guest, IGB_VF).start_conversation();
    for number in 1..=moves {
        let report;
        (guest, report) = guest.migrate(Launch::only_a_name().await_guest());
        println!("Move {number}: {report}");
        let conversation = Conversation(&guest);
        conversation.assert_goes_past(conversation.heard());
    }
    guest.assert_memory_is_intact();
    Conversation(&guest).assert_ends_whole();
    guest.power_off();
}

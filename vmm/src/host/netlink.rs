//! Asking the kernel about network interfaces, and changing them.

use std::io;
use std::os::fd::OwnedFd;

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::{LinkAttribute, LinkExtentMask, LinkFlags, LinkMessage};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with,
};

/// Enough for an interface with 256 virtual functions.
const LONGEST_MESSAGE: usize = 256 << 10;

/// The socket stays in the network namespace that it was opened in.
pub struct Netlink(OwnedFd);

fn about(index: u32, attributes: Vec<LinkAttribute>) -> LinkMessage {
    let mut link = LinkMessage::default();
    (link.header.index, link.attributes) = (index, attributes);
    link
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        Ok(Self(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?))
    }

    /// Returns the interfaces in the answer. `flags` must make the kernel mark the answer's end.
    fn exchange(&self, message: Message, flags: u16) -> io::Result<Vec<LinkMessage>> {
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | flags;
        request.finalize();
        let (mut buffer, mut links) = (vec![0; LONGEST_MESSAGE], Vec::new());
        request.serialize(&mut buffer);
        send(&self.0, &buffer[..request.buffer_len()], SendFlags::empty())?;
        loop {
            let (length, _) = recv(&self.0, &mut buffer[..], RecvFlags::empty())?;
            let mut rest = &buffer[..length];
            while !rest.is_empty() {
                let answer = NetlinkMessage::deserialize(rest).map_err(io::Error::other)?;
                rest = rest.get(answer.header.length.next_multiple_of(4) as usize..).unwrap_or(&[]);
                match answer.payload {
                    NetlinkPayload::InnerMessage(Message::NewLink(link)) => links.push(link),
                    NetlinkPayload::Error(error) if error.code.is_some() => {
                        return Err(error.into());
                    }
                    NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(links),
                    _ => {}
                }
            }
        }
    }

    pub fn links(&self) -> io::Result<Vec<LinkMessage>> {
        self.exchange(Message::GetLink(LinkMessage::default()), NLM_F_DUMP)
    }

    /// One interface's attributes, with the settings of its virtual functions.
    pub fn attributes(&self, index: u32) -> io::Result<Vec<LinkAttribute>> {
        let mask = LinkAttribute::ExtMask(vec![LinkExtentMask::Vf, LinkExtentMask::SkipStats]);
        let links = self.exchange(Message::GetLink(about(index, vec![mask])), NLM_F_ACK)?;
        Ok(links.into_iter().flat_map(|link| link.attributes).collect())
    }

    pub fn set(&self, index: u32, attribute: LinkAttribute) -> io::Result<()> {
        self.exchange(Message::SetLink(about(index, vec![attribute])), NLM_F_ACK).map(drop)
    }

    pub fn set_up(&self, index: u32) -> io::Result<()> {
        let mut link = about(index, Vec::new());
        (link.header.flags, link.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        self.exchange(Message::SetLink(link), NLM_F_ACK).map(drop)
    }
}

//! The resolver that `tests/isolate.sh` names. Under `test`, `six` has only an IPv6 address, `both` has
//! one that nothing listens on too, `missing` has none, and every other name is on loopback.

use super::Upstream;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE, rdata::RData};
use std::net::{Ipv4Addr, Ipv6Addr};
use tokio::net::UdpSocket;

pub async fn serve(upstream: &Upstream) {
    let (socket, mut buffer) = (UdpSocket::bind("127.0.0.53:53").await.unwrap(), [0; 1500]);
    while let Ok((length, client)) = socket.recv_from(&mut buffer).await {
        let query = Packet::parse(&buffer[..length]).unwrap();
        let (question, mut reply) = (query.questions[0].clone(), Packet::new_reply(query.id()));
        let name = question.qname.to_string();
        upstream.seen.lock().push(format!("DNS {name}"));
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        let data = match (name.strip_suffix(".test"), question.qtype == QTYPE::TYPE(TYPE::A)) {
            (None | Some("missing"), _) => {
                *reply.rcode_mut() = RCODE::NameError;
                None
            }
            (Some("six"), false) => Some(RData::AAAA("2001:db8::6".parse::<Ipv6Addr>().unwrap().into())),
            (Some("both"), false) => Some(RData::AAAA(Ipv6Addr::LOCALHOST.into())),
            (Some("six"), true) | (_, false) => None,
            (_, true) => Some(RData::A(Ipv4Addr::LOCALHOST.into())),
        };
        reply
            .answers
            .extend(data.map(|data| ResourceRecord::new(question.qname.clone(), CLASS::IN, 0, data)));
        reply.questions.push(question);
        socket.send_to(&reply.build_bytes_vec().unwrap(), client).await.unwrap();
    }
}

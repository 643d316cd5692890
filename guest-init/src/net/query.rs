//! DNS messages. There is no I/O here.

use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE, rdata::RData};
use std::net::Ipv4Addr;

const TTL_SECONDS: u32 = 60;

pub struct Query<'a> {
    id: u16,
    question: Question<'a>,
}

pub enum Answer {
    Address(Ipv4Addr),
    Empty,
    NoSuchName,
    Failure,
}

impl Query<'_> {
    pub fn parse(bytes: &[u8]) -> Option<Query<'_>> {
        let packet = Packet::parse(bytes).ok()?;
        Some(Query { id: packet.id(), question: packet.questions.into_iter().next()? })
    }

    /// The name, if it asks for an IPv4 address.
    pub fn wanted_address(&self) -> Option<String> {
        (self.question.qtype == QTYPE::TYPE(TYPE::A))
            .then(|| self.question.qname.to_string().to_ascii_lowercase())
    }

    pub fn reply(self, answer: Answer) -> Option<Vec<u8>> {
        let mut reply = Packet::new_reply(self.id);
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        match answer {
            Answer::Address(address) => {
                let (name, data) = (self.question.qname.clone(), RData::A(address.into()));
                reply.answers.push(ResourceRecord::new(name, CLASS::IN, TTL_SECONDS, data));
            }
            Answer::Empty => {}
            Answer::NoSuchName => *reply.rcode_mut() = RCODE::NameError,
            Answer::Failure => *reply.rcode_mut() = RCODE::ServerFailure,
        }
        reply.questions.push(self.question);
        reply.build_bytes_vec_compressed().ok()
    }
}

//! A DNS query as guest-init reads it, and then its name as the gate does.

#[path = "../../guest-init/src/net/query.rs"]
mod query;

use coppice_policy::Host;
use query::{Answer, Query};

pub fn seed() -> Vec<u8> {
    b"\x12\x34\x01\x20\0\x01\0\0\0\0\0\x01\x03api\x07Example\x03org\0\0\x01\0\x01\0\0\x29\x04\xd0\0\0\0\0\0\0"
        .into()
}

pub fn run(bytes: &[u8]) -> bool {
    for answer in
        [Answer::Address([198, 18, 0, 2].into()), Answer::Empty, Answer::NoSuchName, Answer::Failure]
    {
        if let Some(reply) = Query::parse(bytes).and_then(|query| query.reply(answer)) {
            assert_eq!(reply[..2], bytes[..2]);
        }
    }
    let name = Query::parse(bytes).and_then(|query| query.wanted_address());
    // A hostile guest skips its resolver, and sends the gate any text.
    let hosts = name.iter().map(String::as_str).chain(str::from_utf8(bytes)).flat_map(str::parse::<Host>);
    hosts.inspect(|host| assert_eq!(host.to_string().parse().ok().as_ref(), Some(host))).count() > 0
}

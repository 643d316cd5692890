//! The guest's resolver. Names that the gate admits get made-up addresses, and the rest do not exist.

use super::{
    Network, OWN_ADDRESS,
    query::{Answer, Query},
};
use coppice_proto::{
    framing,
    guest::{Admission, Egress, egress},
};
use std::{collections::HashMap, io, net::Ipv4Addr, rc::Rc};
use tokio::net::UdpSocket;

/// The rest of 198.18.0.0/15, which is set aside for benchmarks and so is nobody's.
const FIRST: u32 = OWN_ADDRESS.to_bits() + 1;
const CAPACITY: usize = (1 << 17) - 3;

/// It lives in guest RAM, so addresses that programs have cached stay right across snapshots.
#[derive(Default)]
pub struct Names {
    names: Vec<Rc<str>>,
    slots: HashMap<Rc<str>, usize>,
    issued: usize,
}

impl Names {
    fn address_for(&mut self, name: &str) -> Ipv4Addr {
        let slot = self.slots.get(name).copied().unwrap_or_else(|| {
            let (slot, name) = (self.issued % CAPACITY, Rc::<str>::from(name));
            self.issued += 1;
            match self.names.get_mut(slot) {
                Some(oldest) => drop(self.slots.remove(&std::mem::replace(oldest, name.clone()))),
                None => self.names.push(name.clone()),
            }
            self.slots.insert(name, slot);
            slot
        });
        Ipv4Addr::from_bits(FIRST + slot as u32)
    }

    /// The name behind a made-up address, or else the address itself.
    pub fn host_at(&self, address: Ipv4Addr) -> String {
        let name = self.names.get(address.to_bits().wrapping_sub(FIRST) as usize);
        name.map_or_else(|| address.to_string(), |name| name.to_string())
    }
}

pub async fn serve(socket: UdpSocket, network: Rc<Network>) {
    let (socket, mut buffer) = (Rc::new(socket), [0; 1500]);
    loop {
        let Ok((length, client)) = socket.recv_from(&mut buffer).await else { continue };
        let (query, socket, network) = (buffer[..length].to_vec(), socket.clone(), network.clone());
        tokio::task::spawn_local(async move {
            if let Some(reply) = answer(&query, &network).await {
                let _ = socket.send_to(&reply, client).await;
            }
        });
    }
}

async fn answer(query: &[u8], network: &Network) -> Option<Vec<u8>> {
    let query = Query::parse(query)?;
    // Other kinds of record get an empty answer and never leave the guest.
    let Some(name) = query.wanted_address() else { return query.reply(Answer::Empty) };
    query.reply(match resolve(name, network).await {
        Ok(address) => address.map_or(Answer::NoSuchName, Answer::Address),
        Err(_) => {
            super::count_reset();
            Answer::Failure
        }
    })
}

async fn resolve(name: String, network: &Network) -> io::Result<Option<Ipv4Addr>> {
    // An image's own `/etc/hosts` may lack it.
    if name == "localhost" {
        return Ok(Some(Ipv4Addr::LOCALHOST));
    }
    if name.as_bytes() == rustix::system::uname().nodename().to_bytes() {
        return Ok(Some(OWN_ADDRESS));
    }
    let mut stream = network.open()?;
    framing::send(&mut stream, &Egress { kind: Some(egress::Kind::Resolve(name.clone())) }).await?;
    let admission: Admission = framing::receive(&mut stream, framing::MAX_REPLY).await?;
    Ok(admission.admitted.then(|| network.names.borrow_mut().address_for(&name)))
}

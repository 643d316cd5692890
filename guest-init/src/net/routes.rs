//! Routes outside addresses to loopback, and keeps track of which addresses are the guest's own.

use super::{OWN_ADDRESS, steer::Steering};
use anyhow::Result;
use futures_util::StreamExt;
use rtnetlink::{
    LinkUnspec, MulticastGroup, RouteMessageBuilder,
    packet_core::NetlinkPayload,
    packet_route::{
        IpProtocol, RouteNetlinkMessage,
        address::{AddressAttribute, AddressMessage},
        route::{RouteScope, RouteType},
        rule::{RuleAction, RuleAttribute},
    },
};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use tokio::task::spawn_local;

const LOOPBACK: u32 = 1;
/// A table of its own, consulted after the main one. There the route would make every address count
/// as local, and a container's published port would catch outbound traffic.
const TABLE: u32 = 198;
const RULE_PRIORITY: u32 = 40_000;

/// `steering` is for IPv4, then for IPv6.
pub async fn install(steering: [Steering; 2]) -> Result<()> {
    let (connection, netlink, mut events) =
        rtnetlink::new_multicast_connection(&[MulticastGroup::Ipv4Ifaddr, MulticastGroup::Ipv6Ifaddr])?;
    spawn_local(connection);
    netlink.link().set(LinkUnspec::new_with_index(LOOPBACK).up().build()).execute().await?;
    netlink.address().add(LOOPBACK, OWN_ADDRESS.into(), 32).execute().await?;
    let set_local =
        move |address: IpAddr, local| steering[usize::from(address.is_ipv6())].set_local(address, local);
    set_local(OWN_ADDRESS.into(), true)?;
    set_local(Ipv6Addr::LOCALHOST.into(), true)?;

    let route =
        RouteMessageBuilder::<Ipv4Addr>::new().table_id(TABLE).kind(RouteType::Local).scope(RouteScope::Host);
    netlink.route().add(route.output_interface(LOOPBACK).pref_source(OWN_ADDRESS).build()).execute().await?;
    // Other protocols find no route, and so fail at once.
    let mut rule =
        netlink.rule().add().v4().action(RuleAction::ToTable).table_id(TABLE).priority(RULE_PRIORITY);
    rule.message_mut().attributes.push(RuleAttribute::IpProtocol(IpProtocol::Tcp));
    rule.execute().await?;
    let route = RouteMessageBuilder::<Ipv6Addr>::new().table_id(TABLE).kind(RouteType::Local);
    netlink.route().add(route.output_interface(LOOPBACK).build()).execute().await?;
    let mut rule =
        netlink.rule().add().v6().action(RuleAction::ToTable).table_id(TABLE).priority(RULE_PRIORITY);
    rule.message_mut().attributes.push(RuleAttribute::IpProtocol(IpProtocol::Tcp));
    rule.execute().await?;

    // A bridge that the user adds has an address too, and connections to it must stay in the guest.
    spawn_local(async move {
        let _open = netlink;
        while let Some((event, _)) = events.next().await {
            let (message, local) = match event.payload {
                NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewAddress(message)) => (message, true),
                NetlinkPayload::InnerMessage(RouteNetlinkMessage::DelAddress(message)) => (message, false),
                _ => continue,
            };
            if let Some(Err(error)) = address(&message).map(|address| set_local(address, local)) {
                eprintln!("guest-init: cannot track a local address: {error}");
            }
        }
    });
    Ok(())
}

fn address(message: &AddressMessage) -> Option<IpAddr> {
    message.attributes.iter().find_map(|attribute| match attribute {
        AddressAttribute::Local(address) | AddressAttribute::Address(address @ IpAddr::V6(_)) => {
            Some(*address)
        }
        _ => None,
    })
}

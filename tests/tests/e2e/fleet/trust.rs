//! What a join token and a node's certificate are good for. The test joins as a fourth node.

use super::{assert_secret_is_added, grant_with_secret, pinned, small, take_turn, text};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use coppice_proto::{
    Code, Fault,
    node::{
        Empty, JoinRequest, RenewRequest, SandboxId, SecretRequest, control_client::ControlClient,
        node_client::NodeClient,
    },
    tls::{CONTROL_NAME, Credentials, NODE_HEADER, new_key, node_name},
};
use coppice_tests::{RUNTIME, cluster::NODE_PORT, until};
use serde_json::json;
use tonic::{Request, Response, Status};

/// A token's secret, and the certificate of the cluster's authority.
fn parts_of(token: &str) -> (String, Vec<u8>) {
    let (secret, authority) = token.strip_prefix("cpn_").unwrap().split_once('.').unwrap();
    (secret.into(), BASE64_URL_SAFE_NO_PAD.decode(authority).unwrap())
}

fn as_node<T>(id: &str, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert(NODE_HEADER, id.parse().unwrap());
    request
}

fn answer<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, Fault> {
    RUNTIME.block_on(call).map(Response::into_inner).map_err(Fault::from)
}

#[track_caller]
fn assert_refused<T>(answer: Result<T, Fault>, codes: &[Code]) {
    let fault = answer.err().expect("it was let through");
    assert!(codes.contains(&fault.code), "{fault}");
}

#[test]
fn a_token_joins_one_node_whose_certificate_opens_nothing_of_the_others() {
    const BARRED: &[Code] = &[Code::Unauthenticated, Code::PermissionDenied];
    let cluster = take_turn();
    let team = cluster.team("trust");
    let sandbox = team.create(small(json!({ "grant": grant_with_secret(&team), "placement": pinned("a") })));
    assert_secret_is_added(&sandbox);
    let owner = text(&sandbox.inspect()["node"]);

    let (secret, authority) = parts_of(&cluster.join_token());
    let credentials = Credentials::new(&authority).unwrap();
    // Each is a new connection, which shows the certificate that is installed by then.
    let dial = |address: &str, name: &str| {
        RUNTIME.block_on(async { credentials.channel(vec![address.into()], name) })
    };
    let control = |replica: usize| ControlClient::new(dial(&cluster.fleet_addresses[replica], CONTROL_NAME));
    let join = |replica, secret: &str, name: &str, public_key: &[u8]| {
        let (secret, name, public_key) = (secret.into(), name.into(), public_key.to_vec().into());
        answer(control(replica).join(JoinRequest { secret, name, public_key }))
    };

    let (key, next_key) = (new_key(), new_key());
    assert_refused(answer(control(0).enter(as_node(&owner, Empty {}))), BARRED);
    assert_refused(join(0, "made-up", "fourth", key.public_key_raw()), BARRED);
    let certificate = join(0, &secret, "fourth", key.public_key_raw()).unwrap();
    assert_refused(join(1, &secret, "fifth", next_key.public_key_raw()), BARRED);

    let id = certificate.node;
    credentials.install(certificate.der.to_vec(), &key).unwrap();
    let request = RenewRequest { public_key: next_key.public_key_raw().to_vec().into() };
    assert_refused(answer(control(1).renew(as_node(&owner, request.clone()))), BARRED);
    let renewed = answer(control(1).renew(as_node(&id, request.clone()))).unwrap();
    assert!(renewed.node == id && renewed.renew_at < renewed.expires_at);
    credentials.install(renewed.der.to_vec(), &next_key).unwrap();
    assert!(answer(control(0).enter(as_node(&id, Empty {}))).is_ok());

    let wanted = SecretRequest { sandbox: sandbox.id.clone(), name: "token".into() };
    assert_refused(answer(control(0).get_secret(as_node(&owner, wanted.clone()))), BARRED);
    assert_refused(
        answer(control(0).get_secret(as_node(&id, wanted))),
        &[Code::PermissionDenied, Code::SandboxNotFound, Code::SecretNotFound],
    );
    let address = format!("{}:{NODE_PORT}", cluster.nodes[0].host().control_address());
    let mut neighbour = NodeClient::new(dial(&address, &node_name(&owner)));
    assert_refused(answer(neighbour.delete(as_node(&id, SandboxId { id: sandbox.id.clone() }))), BARRED);
    assert_secret_is_added(&sandbox);

    cluster.operator.call("DELETE /nodes/fourth?force=true", json!({})).ok();
    for replica in 0..2 {
        until("the removed node to be refused", || {
            let renewal = answer(control(replica).renew(as_node(&id, request.clone())));
            renewal.is_err_and(|fault| fault.code == Code::NodeNotFound)
        });
    }
    assert_eq!(cluster.operator.call("DELETE /nodes/a", json!({})).code(), "node_in_use");
}

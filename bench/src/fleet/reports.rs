//! A simulated node joins and reports as the agent does, with a key and a connection of its own.

use super::{node::Node, router};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use coppice_proto::{
    node::{JoinRequest, NodeReport, control_client::ControlClient},
    tls::{self, CONTROL_NAME, Credentials, NODE_HEADER},
};
use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};
use tokio::{
    net::TcpListener,
    time::{sleep, timeout},
};
use tonic::{Request, Status, metadata::AsciiMetadataValue, transport::Channel};

// The agent's own times.
const ALL_EVERY: Duration = Duration::from_secs(60);
const FIRST_INTERVAL: Duration = Duration::from_secs(20);
const RETRY: Duration = Duration::from_millis(500);

/// Returns once its first report is answered. `phase`, from 0 to 1, staggers the later ones.
pub async fn join(server: &str, token: &str, name: String, phase: f64) -> Arc<Node> {
    let (secret, authority) = token.strip_prefix("cpn_").unwrap().split_once('.').unwrap();
    let credentials = Credentials::new(&BASE64_URL_SAFE_NO_PAD.decode(authority).unwrap()).unwrap();
    let connect = || ControlClient::new(credentials.channel(vec![server.to_owned()], CONTROL_NAME));
    let key = tls::new_key();
    let request =
        JoinRequest { secret: secret.into(), name, public_key: key.public_key_raw().to_vec().into() };
    let certificate = connect().join(request).await.unwrap().into_inner();
    credentials.install(certificate.der.to_vec(), &key).unwrap();

    let listener = TcpListener::bind("127.0.0.5:0").await.unwrap();
    let node = Arc::new(Node::new(listener.local_addr().unwrap().to_string()));
    router::serve(node.clone(), &credentials, listener);
    let mut reporter = Reporter {
        node: node.clone(),
        id: certificate.node.parse().unwrap(),
        control: connect(),
        interval: FIRST_INTERVAL,
        all_due: None,
        authority_version: 0,
    };
    assert!(reporter.send().await.unwrap(), "the first report was not taken");
    tokio::spawn(reporter.run(phase));
    node
}

struct Reporter {
    node: Arc<Node>,
    id: AsciiMetadataValue,
    control: ControlClient<Channel>,
    interval: Duration,
    /// When it next reports every sandbox, unless that is now.
    all_due: Option<Instant>,
    authority_version: u64,
}

impl Reporter {
    async fn run(mut self, phase: f64) {
        self.all_due = Some(Instant::now() + ALL_EVERY.mul_f64(phase));
        let mut pause = self.interval.mul_f64(phase);
        loop {
            sleep(pause).await;
            (pause, self.all_due) = match self.send().await {
                Ok(true) => (self.interval, self.all_due),
                Ok(false) => (Duration::ZERO, None),
                Err(_) => {
                    self.node.failed_reports.fetch_add(1, Relaxed);
                    (RETRY, None)
                }
            };
        }
    }

    /// Returns false if every sandbox is wanted.
    async fn send(&mut self) -> Result<bool, Status> {
        let sent_at = Instant::now();
        let all = self.all_due.is_none_or(|due| due <= sent_at);
        let report = NodeReport { authority_version: self.authority_version, ..self.node.report(all) };
        let mut request = Request::new(report);
        request.metadata_mut().insert(NODE_HEADER, self.id.clone());
        let answer = timeout(self.interval * 3, self.control.report(request)).await;
        let orders = answer.map_err(|_| Status::unavailable("no answer"))??.into_inner();
        if orders.report_all {
            return Ok(false);
        }
        self.interval = Duration::from_millis(orders.interval_ms);
        self.authority_version = orders.authority.map_or(self.authority_version, |it| it.version);
        self.node.give_up(orders.gone);
        if all {
            self.all_due = Some(sent_at + ALL_EVERY);
        }
        Ok(true)
    }
}

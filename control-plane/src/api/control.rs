//! The face that nodes call.

use crate::{Service, service::LOCAL};
use coppice_proto::{
    Code, Fault, MAX_MESSAGE,
    node::{self, control_server::ControlServer, *},
    socket, tls,
};
use std::{io, path::Path, sync::Arc};
use tokio::net::TcpListener;
use tonic::{Request, Response};

type Answer<T> = Result<Response<T>, tonic::Status>;

fn server(service: Arc<Service>) -> ControlServer<Control> {
    ControlServer::new(Control(service)).max_decoding_message_size(MAX_MESSAGE)
}

/// Serves the one node of `coppice up`, on a socket that only they can reach.
pub fn serve_node(
    service: Arc<Service>,
    path: &Path,
) -> io::Result<impl Future<Output = io::Result<()>> + use<>> {
    let incoming = socket::listen(path)?;
    Ok(async {
        socket::server().serve_with_incoming(server(service), incoming).await.map_err(io::Error::other)
    })
}

/// Serves a cluster's nodes over mutual TLS, until the service stops. While this replica has no database it
/// sends them away, so that they turn to another.
pub async fn serve_fleet(service: Arc<Service>, listener: TcpListener) -> io::Result<()> {
    let (listener, credentials) =
        (listener.into_std()?, service.credentials.get().ok_or(io::ErrorKind::Unsupported)?);
    loop {
        let (incoming, watched) =
            (credentials.incoming(TcpListener::from_std(listener.try_clone()?)?), service.clone());
        let unfit = async move {
            tokio::select! { () = watched.await_contact(false) => {}, () = watched.clone().closing() => {} }
        };
        // Its last connections can take a while to end.
        tokio::spawn(socket::server().serve_with_incoming_shutdown(server(service.clone()), incoming, unfit));
        let fit_again = async {
            service.await_contact(false).await;
            service.await_contact(true).await;
        };
        tokio::select! { () = fit_again => {}, () = service.clone().closing() => return Ok(()) }
    }
}

struct Control(Arc<Service>);

impl Control {
    /// The id of the node that it is from.
    fn open<T>(&self, request: Request<T>) -> Result<(String, T), Fault> {
        let claimed = request.metadata().get(tls::NODE_HEADER).and_then(|it| it.to_str().ok());
        let node = match self.0.credentials.get() {
            None => Some(LOCAL),
            Some(_) => claimed.filter(|id| tls::is_from(&request, &tls::node_name(id))),
        };
        let node =
            node.ok_or_else(|| Code::Unauthenticated.because("the caller has no certificate of that node"))?;
        Ok((node.to_ascii_lowercase(), request.into_inner()))
    }
}

#[tonic::async_trait]
impl control_server::Control for Control {
    async fn join(&self, request: Request<JoinRequest>) -> Answer<Certificate> {
        Ok(Response::new(self.0.join(request.into_inner()).await?))
    }

    async fn renew(&self, request: Request<RenewRequest>) -> Answer<Certificate> {
        let (node, request) = self.open(request)?;
        Ok(Response::new(self.0.certify(&node, &request.public_key).await?))
    }

    async fn enter(&self, request: Request<Empty>) -> Answer<Welcome> {
        Ok(Response::new(self.0.welcome(&self.open(request)?.0).await?))
    }

    async fn report(&self, request: Request<NodeReport>) -> Answer<Orders> {
        let (node, report) = self.open(request)?;
        Ok(Response::new(self.0.take_report(&node, report).await?))
    }

    async fn consult(&self, request: Request<Question>) -> Answer<node::Answer> {
        let (node, question) = self.open(request)?;
        let Some(question::Kind::Tools(asked)) = question.kind else {
            return Ok(Response::new(self.0.answer(Some(&node), None, question).await?));
        };
        let user = self.0.tool_user_on(&node, &question.sandbox, &question.process).await?;
        let reply = Some(super::mcp::answer_message(user.clone(), asked).await?);
        Ok(Response::new(node::Answer {
            reply,
            grant: Some(user.latest_grant().await?),
            ..Default::default()
        }))
    }

    async fn get_secret(&self, request: Request<SecretRequest>) -> Answer<Secret> {
        let (node, request) = self.open(request)?;
        Ok(Response::new(self.0.secret_for_gate(&node, request).await?))
    }
}

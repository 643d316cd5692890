//! The faces of the service. They only translate.

mod e2b;
mod grpc;
mod ingress;
mod listener;
mod rest;

use crate::Service;
use coppice_proto::{
    API_DESCRIPTOR, MAX_MESSAGE,
    api::coppice_server::CoppiceServer,
    node::{Secret, SecretRequest, control_server},
    socket,
};
use listener::{Connections, Peer};
use std::{io, path::Path, sync::Arc};
use tokio::net::TcpListener;
use tonic::{Request, Response, Status, service::Routes};

/// Serves gRPC, REST, E2B's API and ingress on one port.
pub async fn serve_api(
    service: Arc<Service>,
    listener: TcpListener,
    tls: Option<Arc<rustls::ServerConfig>>,
) -> io::Result<()> {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<CoppiceServer<grpc::Grpc>>().await;
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(API_DESCRIPTOR);
        builder.register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let grpc =
        Routes::new(CoppiceServer::new(grpc::Grpc(service.clone())).max_decoding_message_size(MAX_MESSAGE))
            .add_service(health)
            .add_service(reflection().build_v1().map_err(io::Error::other)?)
            .add_service(reflection().build_v1alpha().map_err(io::Error::other)?);
    let api = grpc.into_axum_router().reset_fallback().merge(rest::router(service.clone()));
    let router = ingress::before(api.merge(e2b::router(service.clone())), service);
    axum::serve(Connections::new(listener, tls), router.into_make_service_with_connect_info::<Peer>()).await
}

/// Serves what the node asks of the control plane, on a socket that only they can reach.
pub fn serve_node(
    service: Arc<Service>,
    path: &Path,
) -> io::Result<impl Future<Output = io::Result<()>> + use<>> {
    let incoming = socket::listen(path)?;
    let server = control_server::ControlServer::new(Control(service));
    Ok(async { socket::server().serve_with_incoming(server, incoming).await.map_err(io::Error::other) })
}

struct Control(Arc<Service>);

#[tonic::async_trait]
impl control_server::Control for Control {
    async fn get_secret(&self, request: Request<SecretRequest>) -> Result<Response<Secret>, Status> {
        Ok(Response::new(self.0.secret_for_gate(request.into_inner()).await?))
    }
}

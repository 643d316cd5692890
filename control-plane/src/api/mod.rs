//! The faces of the service. They only translate.

mod console;
mod control;
mod e2b;
mod grpc;
mod ingress;
mod listener;
mod mcp;
mod observe;
mod rest;

pub use control::{serve_fleet, serve_node};

use crate::Service;
use coppice_proto::{API_DESCRIPTOR, MAX_MESSAGE, api::coppice_server::CoppiceServer};
use listener::{Connections, Peer};
use std::{io, sync::Arc};
use tokio::net::TcpListener;
use tonic::service::Routes;

/// Serves gRPC, REST, E2B's API and ingress on one port, until the service stops.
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
    let api = api
        .merge(e2b::router(service.clone()))
        .merge(console::router())
        .layer(axum::middleware::from_fn(observe::api));
    let router = ingress::before(api, service.clone()).into_make_service_with_connect_info::<Peer>();
    axum::serve(Connections::new(listener, tls), router).with_graceful_shutdown(service.closing()).await
}

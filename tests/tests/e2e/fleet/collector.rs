//! An OTLP collector that keeps the spans of one trace, and the names of metrics.

use coppice_tests::{
    RUNTIME,
    cluster::{WORLD, reserve},
};
use opentelemetry_proto::tonic::{
    collector::{
        metrics::v1::{
            ExportMetricsServiceRequest, ExportMetricsServiceResponse,
            metrics_service_server::{MetricsService, MetricsServiceServer},
        },
        trace::v1::{
            ExportTraceServiceRequest, ExportTraceServiceResponse,
            trace_service_server::{TraceService, TraceServiceServer},
        },
    },
    trace::v1::Span,
};
use parking_lot::Mutex;
use std::{collections::BTreeSet, net::SocketAddr, sync::LazyLock};
use tonic::{Request, Response, Status, transport::Server};

pub const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";

pub struct Collector {
    pub address: SocketAddr,
    pub spans: Mutex<Vec<Span>>,
    pub metrics: Mutex<BTreeSet<String>>,
}

pub static COLLECTOR: LazyLock<Collector> = LazyLock::new(|| {
    let address = reserve(WORLD);
    RUNTIME.spawn(async move {
        let traces = Server::builder().add_service(TraceServiceServer::new(Intake));
        traces.add_service(MetricsServiceServer::new(Intake)).serve(address).await.unwrap();
    });
    Collector { address, spans: Mutex::default(), metrics: Mutex::default() }
});

struct Intake;

#[tonic::async_trait]
impl TraceService for Intake {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let scopes = request.into_inner().resource_spans.into_iter().flat_map(|it| it.scope_spans);
        let spans = scopes.flat_map(|scope| scope.spans).filter(|span| hex::encode(&span.trace_id) == TRACE);
        COLLECTOR.spans.lock().extend(spans);
        Ok(Response::new(Default::default()))
    }
}

#[tonic::async_trait]
impl MetricsService for Intake {
    async fn export(
        &self,
        request: Request<ExportMetricsServiceRequest>,
    ) -> Result<Response<ExportMetricsServiceResponse>, Status> {
        let scopes = request.into_inner().resource_metrics.into_iter().flat_map(|it| it.scope_metrics);
        COLLECTOR.metrics.lock().extend(scopes.flat_map(|scope| scope.metrics).map(|metric| metric.name));
        Ok(Response::new(Default::default()))
    }
}

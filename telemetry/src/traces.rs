//! Traces: their export, and the W3C `traceparent` that carries one from process to process.

use opentelemetry::{propagation::TextMapPropagator, trace::TraceContextExt};
use opentelemetry_otlp::{ExporterBuildError, SpanExporter, WithTonicConfig};
use opentelemetry_sdk::{
    Resource,
    propagation::TraceContextPropagator,
    trace::{Sampler, SdkTracerProvider},
};
use std::collections::HashMap;
use tonic::{Request, Status, service::Interceptor, transport::Channel};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

const HEADER: &str = "traceparent";

pub(crate) fn provider(
    collector: Channel,
    resource: &Resource,
    sample_ratio: f64,
) -> Result<SdkTracerProvider, ExporterBuildError> {
    Ok(SdkTracerProvider::builder()
        .with_batch_exporter(SpanExporter::builder().with_tonic().with_channel(collector).build()?)
        .with_sampler(Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(sample_ratio))))
        .with_resource(resource.clone())
        .build())
}

/// Names the current span, if traces are on and there is one.
pub fn traceparent() -> Option<String> {
    let span = Span::current();
    if span.is_disabled() {
        return None;
    }
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject_context(&span.context(), &mut headers);
    headers.remove(HEADER)
}

/// Makes a new span the child of the one named. A malformed name is ignored.
pub fn follow(span: &Span, traceparent: &str) {
    if span.is_disabled() {
        return;
    }
    let headers = HashMap::from([(HEADER.to_owned(), traceparent.to_owned())]);
    let parent = TraceContextPropagator::new().extract(&headers);
    if parent.span().span_context().is_valid() {
        let _ = span.set_parent(parent);
    }
}

/// The span of a request that is being served, in the caller's trace or in a new one.
pub fn server_span(name: &str, headers: &hyper::HeaderMap) -> Span {
    let span = tracing::info_span!(parent: None, "request", otel.name = name, otel.kind = "server");
    if let Some(parent) = headers.get(HEADER).and_then(|value| value.to_str().ok()) {
        follow(&span, parent);
    }
    span
}

/// Makes each gRPC call part of the current trace.
#[derive(Clone, Copy)]
pub struct Propagate;

impl Interceptor for Propagate {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(value) = traceparent().and_then(|text| text.parse().ok()) {
            request.metadata_mut().insert(HEADER, value);
        }
        Ok(request)
    }
}

//! The few calls of the `Node` service that creates lead to.

use super::node::{Node, stock};
use coppice_proto::{
    Code, Fault,
    node::{Empty, Pools, StockName},
    socket,
    tls::{self, Credentials},
};
use prost::Message;
use std::{
    convert::Infallible,
    future::{Ready, ready},
    sync::Arc,
};
use tokio::net::TcpListener;
use tonic::{
    Request, Response, Status,
    body::Body,
    codegen::{BoxFuture, http},
    server::{Grpc, UnaryService},
};
use tonic_prost::ProstCodec;

type Reply = BoxFuture<http::Response<Body>, Infallible>;
type Handler<Q, A> = fn(&Node, Q) -> Result<A, Fault>;

pub fn serve(node: Arc<Node>, credentials: &Arc<Credentials>, listener: TcpListener) {
    let service = tower::service_fn(move |request: http::Request<Body>| route(node.clone(), request));
    tokio::spawn(socket::server().serve_with_incoming(service, credentials.incoming(listener)));
}

fn route(node: Arc<Node>, request: http::Request<Body>) -> Reply {
    let uri = request.uri().clone();
    match uri.path().trim_start_matches("/coppice.node.v1.Node/") {
        "Create" => unary(node, request, Node::create),
        "Assign" => unary(node, request, Node::assign),
        "Settle" => unary(node, request, Node::settle),
        "Delete" => unary(node, request, Node::delete),
        "GetStock" => unary(node, request, |_, _: StockName| Ok(stock())),
        "SetPools" => unary(node, request, |_, _: Pools| Ok(Empty {})),
        other => {
            eprintln!("a simulated node has no answer to {other}");
            let refusal: http::Response<Body> = Status::unimplemented(other).into_http();
            Box::pin(ready(Ok(refusal)))
        }
    }
}

fn unary<Q, A>(node: Arc<Node>, request: http::Request<Body>, handler: Handler<Q, A>) -> Reply
where
    Q: Message + Default + 'static,
    A: Message + 'static,
{
    Box::pin(async move {
        let mut grpc = Grpc::new(ProstCodec::<A, Q>::default());
        Ok(grpc.unary(Method { node, handler }, request).await)
    })
}

struct Method<Q, A> {
    node: Arc<Node>,
    handler: Handler<Q, A>,
}

impl<Q, A> UnaryService<Q> for Method<Q, A> {
    type Response = A;
    type Future = Ready<Result<Response<A>, Status>>;

    fn call(&mut self, request: Request<Q>) -> Self::Future {
        let answer = if tls::is_from(&request, tls::CONTROL_NAME) {
            (self.handler)(&self.node, request.into_inner())
        } else {
            Err(Code::Unauthenticated.because("the caller is not the control plane"))
        };
        ready(answer.map(Response::new).map_err(Status::from))
    }
}

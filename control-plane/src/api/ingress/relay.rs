//! Passes one HTTP request to a sandbox's port, and its reply back.

use crate::{Result, service::Visitor};
use axum::{body::Body, extract::Request, response::Response};
use coppice_gate::{Duplex, wire};
use coppice_proto::{Code, Fault};
use futures_util::{StreamExt, TryStreamExt};
use hyper::{
    Version,
    client::conn::{http1, http2},
    header::{self, HeaderValue},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{
    ClientConfig, DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use std::{future::ready, io, sync::Arc};
use tokio_rustls::TlsConnector;
use tokio_util::io::{ReaderStream, StreamReader};

const BUFFER: usize = 64 << 10;

/// Each request has a connection of its own: HTTP/2 for gRPC, and HTTP/1.1 for the rest.
pub async fn relay(visitor: Visitor, mut request: Request) -> Result<Response> {
    let (input, writer) = tokio::io::duplex(BUFFER);
    let input = ReaderStream::with_capacity(input, BUFFER).map_err(|error| Code::Internal.because(error));
    let (host, has_tls) =
        (visitor.host().and_then(|host| HeaderValue::try_from(host).ok()), visitor.has_tls());
    let output = visitor.connect(input.boxed()).await?.try_take_while(|piece| ready(Ok(!piece.is_empty())));
    let guest = tokio::io::join(StreamReader::new(output.map_err(io::Error::other)), writer);

    let is_grpc = request.version() == Version::HTTP_2
        && request
            .headers()
            .get(header::CONTENT_TYPE)
            .is_some_and(|it| it == "application/grpc" || it.as_bytes().starts_with(b"application/grpc+"));
    let client = wire::offered_upgrade(&request).is_some().then(|| hyper::upgrade::on(&mut request));
    wire::as_http1(&mut request);
    wire::end_hop(request.headers_mut(), client.is_some());
    if let Some(asked) = host.and_then(|host| request.headers_mut().insert(header::HOST, host)) {
        request.headers_mut().insert("x-forwarded-host", asked);
    }
    let guest = TokioIo::new(if has_tls { start_tls(guest, is_grpc).await? } else { Box::new(guest) });
    let mut response = if is_grpc {
        wire::as_http2(&mut request, has_tls).map_err(|error| Code::InvalidArgument.because(error))?;
        let (mut sender, connection) =
            http2::handshake(TokioExecutor::new(), guest).await.map_err(no_answer)?;
        tokio::spawn(connection);
        sender.send_request(request).await.map_err(no_answer)?
    } else {
        let (mut sender, connection) =
            http1::Builder::new().max_buf_size(2 * BUFFER).handshake(guest).await.map_err(no_answer)?;
        tokio::spawn(connection.with_upgrades());
        sender.send_request(request).await.map_err(no_answer)?
    };
    if wire::pass_back(&mut response) {
        let (client, guest) = (
            client.ok_or_else(|| no_answer("it switched protocols unasked"))?,
            hyper::upgrade::on(&mut response),
        );
        tokio::spawn(async move {
            let (client, guest) = tokio::try_join!(client, guest).map_err(io::Error::other)?;
            tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(guest)).await
        });
    }
    Ok(response.map(Body::new))
}

fn no_answer(error: impl std::fmt::Display) -> Fault {
    Code::GuestError.because(format!("the sandbox's port did not answer in HTTP: {error}"))
}

async fn start_tls(guest: impl Duplex, http2: bool) -> Result<Box<dyn Duplex>> {
    let builder =
        ClientConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
    let builder =
        builder.map_err(no_answer)?.dangerous().with_custom_certificate_verifier(Arc::new(AnyCertificate));
    let mut config = builder.with_no_client_auth();
    config.alpn_protocols = vec![if http2 { b"h2".into() } else { b"http/1.1".into() }];
    let name = ServerName::try_from("localhost").map_err(no_answer)?;
    let (reader, writer) =
        tokio::io::split(TlsConnector::from(Arc::new(config)).connect(name, guest).await.map_err(no_answer)?);
    // Many servers close without TLS's own last word.
    let is_abrupt =
        |piece: &io::Result<_>| piece.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::UnexpectedEof);
    let pieces =
        ReaderStream::with_capacity(reader, BUFFER).take_while(move |piece| ready(!is_abrupt(piece)));
    Ok(Box::new(tokio::io::join(StreamReader::new(pieces), writer)))
}

/// Nothing lies between the link and the port, so a certificate has nothing to prove.
#[derive(Debug)]
struct AnyCertificate;

type Verdict<T> = std::result::Result<T, rustls::Error>;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        default_provider().signature_verification_algorithms.supported_schemes()
    }
}

//! The RPCs in the API's descriptor, called with messages that are encoded from that descriptor.

use super::{Outcome, SCENE, assert_covered, native};
use bytes::Bytes;
use coppice_proto::{API_DESCRIPTOR, Code};
use coppice_tests::RUNTIME;
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::{Message, encoding};
use prost_types::{DescriptorProto, FileDescriptorSet};
use serde_json::{Value, json};
use tokio::net::TcpStream;

fn message<'a>(api: &'a FileDescriptorSet, path: &str) -> &'a DescriptorProto {
    api.file
        .iter()
        .flat_map(|file| &file.message_type)
        .find(|it| path.rsplit('.').next() == Some(it.name()))
        .unwrap()
}

fn encode(api: &FileDescriptorSet, of: &DescriptorProto, fields: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (name, value) in fields.as_object().unwrap() {
        let field = of.field.iter().find(|it| it.name() == name);
        let field = field.unwrap_or_else(|| panic!("{} has no {name}", of.name()));
        let tag = field.number() as u32;
        for value in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
            match value {
                Value::String(text) => encoding::string::encode(tag, text, &mut bytes),
                Value::Bool(flag) => encoding::bool::encode(tag, flag, &mut bytes),
                Value::Number(number) => encoding::uint64::encode(tag, &number.as_u64().unwrap(), &mut bytes),
                _ => encoding::bytes::encode(
                    tag,
                    &encode(api, message(api, field.type_name()), value),
                    &mut bytes,
                ),
            }
        }
    }
    bytes
}

/// Adds the fields that REST takes from the path.
fn whole_input(input: &DescriptorProto, call: &native::Call) -> Value {
    let mut fields = call.fields.clone();
    if input.name() == "Upload" {
        fields["sandbox"] = call.subject.clone().into();
        return json!({ "target": fields, "end": true });
    }
    if !call.subject.is_empty() {
        fields[input.field.iter().find(|it| it.number() == 1).unwrap().name()] = call.subject.clone().into();
    }
    if input.field.iter().any(|it| it.name() == "process") {
        fields["process"] = SCENE.process.clone().into();
    }
    fields
}

/// The outcome has the status that REST gives for the same reason code.
async fn send(path: &str, key: Option<&str>, input: &[u8]) -> Outcome {
    let address = &SCENE.server.address;
    let stream = TokioIo::new(TcpStream::connect(address).await.unwrap());
    let (mut sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await.unwrap();
    tokio::spawn(connection);
    let mut request = hyper::Request::post(format!("http://{address}{path}"));
    request = request.header("content-type", "application/grpc").header("te", "trailers");
    if let Some(key) = key {
        request = request.header("authorization", format!("Bearer {key}"));
    }
    let frame = Bytes::from([&[0][..], &(input.len() as u32).to_be_bytes(), input].concat());
    let (head, body) =
        sender.send_request(request.body(Full::new(frame)).unwrap()).await.unwrap().into_parts();
    // A call that fails at once has its status in the head, and the stream may then be reset.
    let body = if head.headers.contains_key("grpc-status") {
        Default::default()
    } else {
        body.collect().await.unwrap()
    };
    let ending = body.trailers().cloned().unwrap_or(head.headers);
    let code = ending.get("coppice-error-code").and_then(|code| Code::named(code.to_str().ok()?));
    let status = if ending["grpc-status"] == "0" { 200 } else { code.map_or(500, Code::http_status) };
    Outcome { status, body: format!("{ending:?} {}", String::from_utf8_lossy(&body.to_bytes())) }
}

#[test]
fn every_rpc_turns_away_those_whom_it_is_not_for() {
    let (scene, mut wrong, mut served) = (&*SCENE, Vec::new(), Vec::new());
    let (descriptor, calls) = (FileDescriptorSet::decode(API_DESCRIPTOR).unwrap(), native::calls(scene));
    for (file, service) in
        descriptor.file.iter().flat_map(|file| file.service.iter().map(move |it| (file, it)))
    {
        for method in &service.method {
            served.push(method.name().to_owned());
            let Some(call) = calls.iter().find(|call| call.name == method.name()) else { continue };
            let input = message(&descriptor, method.input_type());
            let input = encode(&descriptor, input, &whole_input(input, call));
            let path = format!("/{}.{}/{}", file.package(), service.name(), method.name());
            let outcome = |key: Option<&str>| RUNTIME.block_on(send(&path, key, &input));
            wrong.extend(scene.check(&path, call.least, call.stranger, outcome));
        }
    }
    assert_covered(served, calls.iter().map(|call| call.name.into()).collect());
    scene.assert_unharmed(&wrong);
}

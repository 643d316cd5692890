//! Adds a route to the router and to the OpenAPI description at once, so that they cannot differ.

use super::wire::{Call, ErrorBody, Failure, Input, Json, Output};
use crate::{Result, Service};
use axum::{
    Router,
    extract::Request,
    http::Method,
    routing::{MethodFilter, on},
};
use futures_util::TryFutureExt;
use serde::Serialize;
use serde_json::{Value, json};
use std::sync::Arc;
use utoipa::ToSchema;

/// The part of the description that one route adds.
pub struct Operation<'a> {
    pub json: Value,
    schemas: &'a mut serde_json::Map<String, Value>,
}

impl Operation<'_> {
    /// The `content` of a body of this media type and schema.
    pub fn content<T: ToSchema>(&mut self, media_type: &str) -> Value {
        let mut schemas = vec![(T::name().into(), T::schema())];
        T::schemas(&mut schemas);
        self.schemas.extend(schemas.into_iter().map(|(name, schema)| (name, json!(schema))));
        json!({ media_type: { "schema": { "$ref": format!("#/components/schemas/{}", T::name()) } } })
    }

    pub fn add_parameter(&mut self, parameter: Value) {
        self.json["parameters"]
            .as_array_mut()
            .into_iter()
            .for_each(|parameters| parameters.push(parameter.clone()));
    }
}

#[derive(Default)]
pub struct Routes {
    router: Router<Arc<Service>>,
    paths: Value,
    schemas: serde_json::Map<String, Value>,
}

impl Routes {
    /// A route that answers in JSON. `name` is that of the same call in gRPC.
    pub fn at<I: Input, A, F>(
        &mut self,
        method: Method,
        path: &str,
        name: &str,
        handler: impl Fn(Call, I) -> F + Copy + Send + Sync + 'static,
    ) where
        A: Serialize + ToSchema + 'static,
        F: Future<Output = Result<A>> + Send + 'static,
    {
        self.raw(method, path, name, move |call, input| handler(call, input).map_ok(Json));
    }

    pub fn raw<I: Input, O: Output, F>(
        &mut self,
        method: Method,
        path: &str,
        name: &str,
        handler: impl Fn(Call, I) -> F + Copy + Send + Sync + 'static,
    ) where
        F: Future<Output = Result<O>> + Send + 'static,
    {
        let path = format!("/api/v1{path}");
        let mut operation =
            Operation { json: json!({ "operationId": name, "parameters": [] }), schemas: &mut self.schemas };
        for name in ["id", "process"].into_iter().filter(|name| path.contains(&format!("{{{name}}}"))) {
            operation.add_parameter(
                json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } }),
            );
        }
        I::describe(&mut operation);
        let (answer, error) =
            (O::describe(&mut operation), operation.content::<ErrorBody>("application/json"));
        operation.json["responses"] = json!({
            "200": { "description": "Done.", "content": answer },
            "default": { "description": "Failed. From 500 on, the fault is the platform's.", "content": error },
        });
        self.paths[&path][method.as_str().to_ascii_lowercase()] = operation.json;

        let serve = move |call: Call, request: Request| async move {
            let answer = async { handler(call, I::read(request).await?).await };
            answer.await.map(O::respond).map_err(Failure)
        };
        let filter = MethodFilter::try_from(method).expect("the table uses only standard methods");
        self.router = std::mem::take(&mut self.router).route(&path, on(filter, serve));
    }

    pub fn finish(self) -> (Router<Arc<Service>>, Value) {
        let description = json!({
            "openapi": "3.1.0",
            "info": { "title": "Coppice", "version": env!("CARGO_PKG_VERSION") },
            "security": [{ "key": [] }],
            "paths": self.paths,
            "components": { "schemas": self.schemas, "securitySchemes": { "key": { "type": "http", "scheme": "bearer" } } },
        });
        (self.router, description)
    }
}

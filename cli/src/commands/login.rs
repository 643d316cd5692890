//! `secret login`: the part of an OAuth login that needs a person. The server talks to the provider.

use crate::{
    args::LoginOptions,
    client::{Answer, Client},
    output,
};
use anyhow::{Context, Result, anyhow};
use axum::{Router, extract::Query, http::StatusCode};
use coppice_proto::{
    Code,
    api::{BeginLoginRequest, FinishLoginRequest, Secret},
};
use std::{collections::HashMap, net::Ipv4Addr, time::Duration};
use tokio::{net::TcpListener, sync::mpsc};
use tonic::transport::Uri;

/// What RFC 8628 adds to the interval at each `slow_down`.
const SLOWER: Duration = Duration::from_secs(5);

pub async fn run(mut client: Client, options: LoginOptions, client_secret: Option<String>) -> Result<Secret> {
    let LoginOptions {
        name,
        hosts,
        scheme,
        env,
        token_url,
        client_id,
        scopes,
        device_url,
        authorize_url,
        ..
    } = options;
    let (listener, redirect_uri) = match authorize_url {
        Some(_) => Some(listen(options.redirect_uri).await?).unzip(),
        None => (None, None),
    };
    let request = BeginLoginRequest {
        name: name.clone(),
        hosts,
        scheme,
        env,
        token_url,
        client_id,
        client_secret,
        scopes,
        device_url,
        authorize_url,
        redirect_uri,
    };
    let begun = client.begin_login(request).await.answer()?;
    if let Some(url) = &begun.url {
        let code = begun.user_code.map(|code| format!(" and enter {code}")).unwrap_or_default();
        output::hint(&format!("to log in, open {url}{code}"));
    }
    let code = match listener {
        Some(listener) => Some(await_code(listener, begun.state.unwrap_or_default()).await?),
        None => None,
    };
    let (request, mut interval) =
        (FinishLoginRequest { name, login: begun.login, code }, Duration::from_secs(begun.interval_seconds));
    loop {
        tokio::time::sleep(interval).await;
        match client.finish_login(request.clone()).await.answer() {
            Err(fault) if fault.code == Code::LoginPending && !interval.is_zero() => {
                interval += if fault.message == "slow_down" { SLOWER } else { Duration::ZERO };
            }
            finished => return Ok(finished?),
        }
    }
}

async fn listen(redirect_uri: Option<String>) -> Result<(TcpListener, String)> {
    let port_of = |text: &String| {
        let uri = text.parse::<Uri>().ok().filter(|uri| {
            uri.scheme_str() == Some("http") && matches!(uri.host(), Some("127.0.0.1" | "localhost"))
        });
        uri.and_then(|uri| uri.port_u16())
            .context("--redirect-uri must start with http://127.0.0.1:PORT or http://localhost:PORT")
    };
    let port = redirect_uri.as_ref().map_or(Ok(0), port_of)?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
        .await
        .with_context(|| format!("cannot listen on port {port}"))?;
    let own = format!("http://{}/callback", listener.local_addr()?);
    Ok((listener, redirect_uri.unwrap_or(own)))
}

async fn await_code(listener: TcpListener, state: String) -> Result<String> {
    let (sender, mut answers) = mpsc::unbounded_channel();
    let router = Router::new().fallback(async move |Query(query): Query<HashMap<String, String>>| {
        if query.get("state") == Some(&state) && sender.send(query).is_ok() {
            (StatusCode::OK, "Go back to the terminal. You can close this page.\n")
        } else {
            (StatusCode::NOT_FOUND, "That is not the login in progress.\n")
        }
    });
    tokio::spawn(axum::serve(listener, router).into_future());
    let mut answer = answers.recv().await.context("the listener stopped")?;
    answer
        .remove("code")
        .ok_or_else(|| anyhow!("the provider refused with {:?}", answer.remove("error").unwrap_or_default()))
}

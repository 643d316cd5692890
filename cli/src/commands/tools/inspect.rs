//! `tool inspect`: a server's settings and tools, and the changes that wait to be accepted.

use super::tools_table;
use crate::output;
use coppice_proto::api::{ToolChange, ToolServer, ToolServerSpec};

pub fn draw(server: &ToolServer) -> String {
    let spec = server.spec.clone().unwrap_or_default();
    let mut text = output::facts([
        ("name", Some(server.name.clone())),
        ("state", Some(server.state.clone())),
        ("sandbox", server.sandbox.clone()),
        ("problem", server.problem.clone()),
        ("offer", server.offer.clone()),
    ]);
    let terms = output::fields(&spec.tools);
    text +=
        &output::section("Settings", &output::fields(&ToolServerSpec { tools: Default::default(), ..spec }));
    text += &output::section("Terms", &terms);
    if !server.tools.is_empty() {
        text += &output::section("Accepted tools", &tools_table(&server.tools));
    }
    text.extend(server.changes.iter().map(draw_change));
    if let Some(offer) = server.offer.as_ref().filter(|_| !server.changes.is_empty()) {
        text += &output::section(
            "To take these",
            &format!("coppice tool accept {} --offer {offer}", server.name),
        );
    }
    text
}

/// The whole definition, with the span in which the two differ marked.
fn draw_change(change: &ToolChange) -> String {
    let [old, new] = [&change.accepted, &change.offered]
        .map(|json| json.as_deref().map(output::pretty).unwrap_or_default());
    let (old, new): (Vec<&str>, Vec<&str>) = (old.lines().collect(), new.lines().collect());
    let head = old.iter().zip(&new).take_while(|(old, new)| old == new).count();
    let tail =
        old[head..].iter().rev().zip(new[head..].iter().rev()).take_while(|(old, new)| old == new).count();
    let spans = [
        (' ', &old[..head]),
        ('-', &old[head..old.len() - tail]),
        ('+', &new[head..new.len() - tail]),
        (' ', &old[old.len() - tail..]),
    ];
    let lines =
        spans.into_iter().flat_map(|(sign, lines)| lines.iter().map(move |line| format!("{sign} {line}\n")));
    let what = match (&change.accepted, &change.offered) {
        (None, _) => "is new",
        (_, None) => "is gone",
        _ => "has changed",
    };
    output::section(&format!("{} {what}", change.tool), &lines.collect::<String>())
}
